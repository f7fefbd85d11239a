// The experts' up projection with SwiGLU, on the tokens that the router has sorted by expert.
epi.func @moe_gather(%x: tensor<T x K x bf16>, %token: tensor<M x i32>,
                     %w: tensor<G x N x K x bf16>, %ends: tensor<G x i32>) {
  %rows = epi.gather %x, %token
  %wt = epi.transpose %w
  %acc = epi.grouped_matmul %rows, %wt, %ends
  %gate, %up = epi.split %acc {axis = 1}
  %act = epi.silu %gate
  %h = epi.mul %act, %up
  %y = epi.cast %h {to = bf16}
  epi.return %y
}
