// A weight gradient, accumulated in f32. Pass %grad as the output too, to update it in place.
epi.func @wgrad(%dy: tensor<K x M x bf16>, %x: tensor<K x N x bf16>, %grad: tensor<M x N x f32>) {
  %dyt = epi.transpose %dy
  %acc = epi.matmul %dyt, %x
  %sum = epi.add %grad, %acc
  epi.return %sum
}
