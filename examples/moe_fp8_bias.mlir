// Experts in block-scaled fp8, each with its own bias, and then SwiGLU. The weights' scales lie as the weights do.
epi.func @moe_fp8_bias(
    %x: tensor<M x K x f8E4M3FN>,
    %w: tensor<G x N x K x f8E4M3FN>,
    %ends: tensor<G x i32>,
    %sx: tensor<M x ceildiv(K, 128) x f32>,
    %sw: tensor<G x ceildiv(N, 128) x ceildiv(K, 128) x f32>,
    %b: tensor<G x N x bf16>
) {
  %wt = epi.transpose %w
  %swt = epi.transpose %sw
  %acc = epi.grouped_matmul %x, %wt, %ends, %sx, %swt {block_a = [1, 128], block_b = [128, 128]}
  %expert = epi.group_index %ends : tensor<M x i32>
  %bias = epi.gather %b, %expert
  %z = epi.add %acc, %bias
  %gate, %up = epi.split %z {axis = 1}
  %act = epi.silu %gate
  %h = epi.mul %act, %up
  %y = epi.cast %h {to = bf16}
  epi.return %y
}
