// An fp8 weight gradient. Both operands have tokens along K, with a scale for each 128 of them in each row.
epi.func @fp8_wgrad(
    %dy: tensor<M x K x f8E4M3FN>,
    %x: tensor<N x K x f8E4M3FN>,
    %sa: tensor<M x ceildiv(K, 128) x f32>,
    %sb: tensor<ceildiv(K, 128) x N x f32>,
    %grad: tensor<M x N x f32>
) {
  %xt = epi.transpose %x
  %acc = epi.scaled_matmul %dy, %xt, %sa, %sb {block_a = [1, 128], block_b = [128, 1]}
  %sum = epi.add %grad, %acc
  epi.return %sum
}
