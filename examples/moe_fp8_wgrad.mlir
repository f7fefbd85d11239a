// The weight gradient of each expert in fp8. Both operands have the sorted tokens along K, in blocks of 1 x 128.
// The blocks count from the first token, so one that an expert's end falls in serves both of its neighbours.
epi.func @moe_fp8_wgrad(
    %dyt: tensor<M x K x f8E4M3FN>,
    %xt: tensor<N x K x f8E4M3FN>,
    %ends: tensor<G x i32>,
    %sdy: tensor<ceildiv(K, 128) x M x f32>,
    %sx: tensor<ceildiv(K, 128) x N x f32>
) {
  %x = epi.transpose %xt
  %sdyt = epi.transpose %sdy
  %acc = epi.grouped_matmul %dyt, %x, %ends, %sdyt, %sx {block_a = [1, 128], block_b = [128, 1]}
  %dw = epi.cast %acc {to = bf16}
  epi.return %dw
}
