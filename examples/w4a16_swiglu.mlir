// A gate and up projection in int4, as compressed-tensors stores it, with SwiGLU. A group has 32 terms.
epi.func @w4a16_swiglu(%x: tensor<M x K x bf16>, %w: tensor<N x K/8 x i32>, %scale: tensor<N x K/32 x bf16>) {
  %none = epi.constant {value = 0}
  %eight = epi.broadcast %none : tensor<8 x i32>
  %place = epi.iota %eight {axis = 0}
  %shift = epi.mul %place, 4
  %words = epi.reshape %w : tensor<N x K/8 x 1 x i32>
  %shifted = epi.shr %words, %shift
  %nibbles = epi.and %shifted, 15
  %groups = epi.reshape %nibbles : tensor<N x K/32 x 32 x i32>
  %signed = epi.sub %groups, 8
  %scales = epi.reshape %scale : tensor<N x K/32 x 1 x bf16>
  %scaled = epi.mul %signed, %scales
  %flat = epi.reshape %scaled : tensor<N x K x f32>
  %wide = epi.cast %flat {to = bf16}
  %wt = epi.transpose %wide
  %acc = epi.matmul %x, %wt
  %gate, %up = epi.split %acc {axis = 1}
  %open = epi.silu %gate
  %h = epi.mul %open, %up
  %y = epi.cast %h {to = bf16}
  epi.return %y
}
