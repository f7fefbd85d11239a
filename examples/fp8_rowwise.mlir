// An fp8 linear layer with a scale for each row and each column, and a bias.
epi.func @fp8_rowwise(
    %x: tensor<M x K x f8E4M3FN>,
    %w: tensor<N x K x f8E4M3FN>,
    %sa: tensor<M x 1 x f32>,
    %sb: tensor<1 x N x f32>,
    %b: tensor<N x bf16>
) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %rows = epi.mul %acc, %sa
  %scaled = epi.mul %rows, %sb
  %z = epi.add %scaled, %b
  %y = epi.cast %z {to = bf16}
  epi.return %y
}
