// The backward pass of bias and tanh GELU: the gradient of %z, gelu(%z) again, and the bias gradient.
epi.func @dgelu_dbias(%dy: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %z: tensor<M x N x bf16>) {
  %acc = epi.matmul %dy, %w
  // With u = z * (c0 + c1 * z^2) and p = (1 + tanh(u)) / 2, gelu(z) = z * p.
  %square = epi.mul %z, %z
  %cubic = epi.mul %square, 0.035677408136300125
  %ratio = epi.add %cubic, 0.7978845608028654
  %u = epi.mul %z, %ratio
  %t = epi.tanh %u
  %half = epi.mul %t, 0.5
  %p = epi.add %half, 0.5
  %act = epi.mul %z, %p
  // gelu'(z) = p + gelu(z) * (1 - t) * (c0 + 3 * c1 * z^2)
  %steep = epi.mul %square, 0.10703222440890037
  %du = epi.add %steep, 0.7978845608028654
  %rest = epi.sub 1.0, %t
  %damped = epi.mul %act, %rest
  %bend = epi.mul %damped, %du
  %slope = epi.add %p, %bend
  %grad = epi.mul %acc, %slope
  %dz = epi.cast %grad {to = bf16}
  %y = epi.cast %act {to = bf16}
  %sums = epi.reduce %grad {kind = "sum", axes = [0]}
  %dbias = epi.reshape %sums : tensor<N x f32>
  epi.return %dz, %y, %dbias
}
