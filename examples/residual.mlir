// A linear layer added to the residual stream.
epi.func @residual(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %r: tensor<M x N x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %h = epi.add %acc, %r
  %y = epi.cast %h {to = bf16}
  epi.return %y
}
