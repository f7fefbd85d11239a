// Experts in block-scaled fp8, as in DeepSeek-V3. The weights' scales lie as the weights do.
epi.func @moe_fp8(
    %x: tensor<M x K x f8E4M3FN>,
    %w: tensor<G x N x K x f8E4M3FN>,
    %ends: tensor<G x i32>,
    %sx: tensor<M x ceildiv(K, 128) x f32>,
    %sw: tensor<G x ceildiv(N, 128) x ceildiv(K, 128) x f32>
) {
  %wt = epi.transpose %w
  %swt = epi.transpose %sw
  %acc = epi.grouped_matmul %x, %wt, %ends, %sx, %swt {block_a = [1, 128], block_b = [128, 128]}
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}
