// RMSNorm, and then a linear layer.
epi.func @norm_linear(%x: tensor<M x K x bf16>, %gain: tensor<K x bf16>, %w: tensor<N x K x bf16>) {
  %square = epi.mul %x, %x
  %power = epi.reduce %square {kind = "mean", axes = [1]}
  %safe = epi.add %power, 1e-6
  %inverse = epi.rsqrt %safe
  %unit = epi.mul %x, %inverse
  %weighted = epi.mul %unit, %gain
  %normed = epi.cast %weighted {to = bf16}
  %wt = epi.transpose %w
  %acc = epi.matmul %normed, %wt
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}
