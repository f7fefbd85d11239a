// fp8 weights with a scale for each block of 128 x 128, and bf16 activations.
epi.func @w8a16_block(%x: tensor<M x K x bf16>, %w: tensor<N x K x f8E4M3FN>,
                      %scale: tensor<N/128 x K/128 x f32>) {
  %blocks = epi.reshape %w : tensor<N/128 x 128 x K/128 x 128 x f8E4M3FN>
  %scales = epi.reshape %scale : tensor<N/128 x 1 x K/128 x 1 x f32>
  %scaled = epi.mul %blocks, %scales
  %flat = epi.reshape %scaled : tensor<N x K x f32>
  %wide = epi.cast %flat {to = bf16}
  %wt = epi.transpose %wide
  %acc = epi.matmul %x, %wt
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}
