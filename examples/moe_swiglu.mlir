// SwiGLU for a mixture of experts. Tokens are sorted by expert, and %ends says where each one's rows end.
epi.func @moe_swiglu(%x: tensor<M x K x bf16>, %w: tensor<G x N x K x bf16>, %ends: tensor<G x i32>) {
  %wt = epi.transpose %w
  %acc = epi.grouped_matmul %x, %wt, %ends
  %gate, %up = epi.split %acc {axis = 1}
  %act = epi.silu %gate
  %h = epi.mul %act, %up
  %y = epi.cast %h {to = bf16}
  epi.return %y
}
