// The experts' down projection. Each row is weighted, and added to its token's row of the residual stream.
epi.func @moe_combine(%h: tensor<M x K x bf16>, %w: tensor<G x N x K x bf16>, %ends: tensor<G x i32>,
                      %weight: tensor<M x 1 x f32>, %token: tensor<M x i32>, %stream: tensor<T x N x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.grouped_matmul %h, %wt, %ends
  %weighted = epi.mul %acc, %weight
  %rows = epi.cast %weighted {to = bf16}
  %y = epi.scatter %stream, %token, %rows {combine = "add"}
  epi.return %y
}
