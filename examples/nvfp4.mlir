// A linear layer quantised to NVFP4: an fp8 scale for each 16 outputs, in the blocked layout.
// An output stands for its fp4 value times its scale times %tensor_scale.
epi.func @nvfp4(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %tensor_scale: f32) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %relative = epi.div %acc, %tensor_scale
  %runs = epi.reshape %relative : tensor<M x N/16 x 16 x f32>
  %magnitude = epi.abs %runs
  %peak = epi.reduce %magnitude {kind = "max", axes = [2]}
  %ideal = epi.div %peak, 6.0
  %nonzero = epi.max %ideal, 0.001953125  // the least positive f8E4M3FN
  %step = epi.cast %nonzero {to = f8E4M3FN}
  %units = epi.div %runs, %step
  %flat = epi.reshape %units : tensor<M x N x f32>
  %q = epi.cast %flat {to = f4E2M1FN}
  %grid = epi.reshape %step : tensor<M x N/16 x f8E4M3FN>
  %scales = epi.to_blocked %grid
  epi.return %q, %scales
}
