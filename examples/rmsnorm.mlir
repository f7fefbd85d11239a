// A linear layer, then RMSNorm. The bound on N lets a row stay on chip.
epi.func @rmsnorm(
    %x: tensor<M x K x bf16>,
    %w: tensor<N x K x bf16>,
    %g: tensor<N x bf16>
) attributes {bounds = {N = 2048}} {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %square = epi.mul %acc, %acc
  %power = epi.reduce %square {kind = "mean", axes = [1]}
  %safe = epi.add %power, 1e-6
  %inverse = epi.rsqrt %safe
  %unit = epi.mul %acc, %inverse
  %weighted = epi.mul %unit, %g
  %y = epi.cast %weighted {to = bf16}
  epi.return %y
}
