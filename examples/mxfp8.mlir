// A linear layer quantised to MXFP8: a power-of-two scale for each 32 outputs, in the blocked layout.
epi.func @mxfp8(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %runs = epi.reshape %acc : tensor<M x N/32 x 32 x f32>
  %magnitude = epi.abs %runs
  %peak = epi.reduce %magnitude {kind = "max", axes = [2]}
  %ideal = epi.div %peak, 448.0
  %step = epi.cast %ideal {to = f8E8M0FNU, round = "up"}
  %units = epi.div %runs, %step
  %flat = epi.reshape %units : tensor<M x N x f32>
  %q = epi.cast %flat {to = f8E4M3FN}
  %grid = epi.reshape %step : tensor<M x N/32 x f8E8M0FNU>
  %scales = epi.to_blocked %grid
  epi.return %q, %scales
}
