// An int8 linear layer. Each row of %x has a scale and a zero point, and each row of %w a scale.
// (x - zero) w = x w - zero * sums, where %sums holds the sum of each row of %w.
epi.func @int8_zero_point(
    %x: tensor<M x K x ui8>,
    %w: tensor<N x K x i8>,
    %zero: tensor<M x 1 x i32>,
    %sums: tensor<N x i32>,
    %sx: tensor<M x 1 x f32>,
    %sw: tensor<N x f32>
) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %offset = epi.mul %zero, %sums
  %centred = epi.sub %acc, %offset
  %rows = epi.mul %centred, %sx
  %scaled = epi.mul %rows, %sw
  %y = epi.cast %scaled {to = bf16}
  epi.return %y
}
