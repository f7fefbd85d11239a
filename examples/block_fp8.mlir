// A linear layer quantised to fp8, with an f32 scale for each 128x128 block.
epi.func @block_fp8(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %blocks = epi.reshape %acc : tensor<M/128 x 128 x N/128 x 128 x f32>
  %magnitude = epi.abs %blocks
  %peak = epi.reduce %magnitude {kind = "max", axes = [1, 3]}
  %nonzero = epi.max %peak, 1e-10
  %step = epi.div %nonzero, 448.0
  %units = epi.div %blocks, %step
  %flat = epi.reshape %units : tensor<M x N x f32>
  %q = epi.cast %flat {to = f8E4M3FN}
  %scales = epi.reshape %step : tensor<M/128 x N/128 x f32>
  epi.return %q, %scales
}
