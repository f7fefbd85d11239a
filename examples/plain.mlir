// A linear layer with no epilogue but the cast.
epi.func @plain(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}
