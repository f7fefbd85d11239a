// SwiGLU with separate weights for the gate and the up projection.
epi.func @gated_mlp(%x: tensor<M x K x bf16>, %w_gate: tensor<N x K x bf16>, %w_up: tensor<N x K x bf16>) {
  %gate_t = epi.transpose %w_gate
  %up_t = epi.transpose %w_up
  %gate = epi.matmul %x, %gate_t
  %up = epi.matmul %x, %up_t
  %act = epi.silu %gate
  %h = epi.mul %act, %up
  %y = epi.cast %h {to = bf16}
  epi.return %y
}
