// SwiGLU. The gate's rows of %w come first, then those of the up projection.
epi.func @swiglu(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %gate, %up = epi.split %acc {axis = 1}
  %act = epi.silu %gate
  %h = epi.mul %act, %up
  %y = epi.cast %h {to = bf16}
  epi.return %y
}
