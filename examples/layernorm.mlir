// A linear layer, then LayerNorm. The bound on N lets a row stay on chip.
epi.func @layernorm(
    %x: tensor<M x K x bf16>,
    %w: tensor<N x K x bf16>,
    %g: tensor<N x bf16>,
    %b: tensor<N x bf16>
) attributes {bounds = {N = 2048}} {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %mean = epi.reduce %acc {kind = "mean", axes = [1]}
  %centred = epi.sub %acc, %mean
  %square = epi.mul %centred, %centred
  %power = epi.reduce %square {kind = "mean", axes = [1]}
  %safe = epi.add %power, 1e-5
  %inverse = epi.rsqrt %safe
  %unit = epi.mul %centred, %inverse
  %weighted = epi.mul %unit, %g
  %z = epi.add %weighted, %b
  %y = epi.cast %z {to = bf16}
  epi.return %y
}
