// An fp8 linear layer with a scale for each 1x128 block of %x and each 128x128 block of the weights.
epi.func @fp8_block(
    %x: tensor<M x K x f8E4M3FN>,
    %w: tensor<N x K x f8E4M3FN>,
    %sa: tensor<M x ceildiv(K, 128) x f32>,
    %sb: tensor<ceildiv(K, 128) x ceildiv(N, 128) x f32>
) {
  %wt = epi.transpose %w
  %acc = epi.scaled_matmul %x, %wt, %sa, %sb {block_a = [1, 128], block_b = [128, 128]}
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}
