// 4-bit codes into a table of 16 numbers, as NF4 has: the high nibble first, and a scale for each 64 terms.
epi.func @nf4(%x: tensor<M x K x bf16>, %w: tensor<N x K/2 x ui8>, %absmax: tensor<N x K/64 x 1 x f32>,
              %table: tensor<16 x f32>) {
  %bytes = epi.reshape %w : tensor<N x K/2 x 1 x ui8>
  %high = epi.shr %bytes, 4
  %low = epi.and %bytes, 15
  %pairs = epi.concat %high, %low {axis = 2}
  %codes = epi.reshape %pairs : tensor<N x K/64 x 64 x i32>
  %numbers = epi.gather %table, %codes
  %scaled = epi.mul %numbers, %absmax
  %flat = epi.reshape %scaled : tensor<N x K x f32>
  %wide = epi.cast %flat {to = bf16}
  %wt = epi.transpose %wide
  %acc = epi.matmul %x, %wt
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}
