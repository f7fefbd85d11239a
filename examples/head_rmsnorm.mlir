// A query or key projection with RMSNorm over each head of 128.
epi.func @head_rmsnorm(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %g: tensor<128 x f32>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %heads = epi.reshape %acc : tensor<M x N/128 x 128 x f32>
  %square = epi.mul %heads, %heads
  %power = epi.reduce %square {kind = "mean", axes = [2]}
  %safe = epi.add %power, 1e-6
  %inverse = epi.rsqrt %safe
  %unit = epi.mul %heads, %inverse
  %weighted = epi.mul %unit, %g
  %flat = epi.reshape %weighted : tensor<M x N x f32>
  %y = epi.cast %flat {to = bf16}
  epi.return %y
}
