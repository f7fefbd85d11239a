// An fp8 linear layer with row and column scales. The sum stays in the tensor cores' shorter accumulator.
epi.func @fp8_fast(
    %x: tensor<M x K x f8E4M3FN>,
    %w: tensor<N x K x f8E4M3FN>,
    %sa: tensor<M x 1 x f32>,
    %sb: tensor<1 x N x f32>,
    %b: tensor<N x bf16>
) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt {fast_accum = true}
  %rows = epi.mul %acc, %sa
  %scaled = epi.mul %rows, %sb
  %z = epi.add %scaled, %b
  %y = epi.cast %z {to = bf16}
  epi.return %y
}
