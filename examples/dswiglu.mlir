// The backward pass of SwiGLU, whose saved input %z interleaves gate and up.
// It gives the gradient of %z, and recomputes the forward result.
epi.func @dswiglu(%dy: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %z: tensor<M x 2*N x bf16>) {
  %acc = epi.matmul %dy, %w
  %dh = epi.reshape %acc : tensor<M x N x 1 x f32>
  %pairs = epi.reshape %z : tensor<M x N x 2 x bf16>
  %gate, %up = epi.split %pairs {axis = 2}
  %s = epi.sigmoid %gate
  %act = epi.mul %gate, %s
  // silu'(g) = s + silu(g) * (1 - s)
  %rest = epi.sub 1.0, %s
  %bend = epi.mul %act, %rest
  %slope = epi.add %s, %bend
  %dact = epi.mul %dh, %up
  %dgate = epi.mul %dact, %slope
  %dup = epi.mul %dh, %act
  %dpairs = epi.concat %dgate, %dup {axis = 2}
  %dflat = epi.reshape %dpairs : tensor<M x 2*N x f32>
  %dz = epi.cast %dflat {to = bf16}
  %h = epi.mul %act, %up
  %hflat = epi.reshape %h : tensor<M x N x f32>
  %y = epi.cast %hflat {to = bf16}
  epi.return %dz, %y
}
