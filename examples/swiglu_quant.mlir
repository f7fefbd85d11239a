// SwiGLU, quantised to fp8. Each run of 128 outputs shares an f32 scale.
epi.func @swiglu_quant(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %gate, %up = epi.split %acc {axis = 1}
  %act = epi.silu %gate
  %h = epi.mul %act, %up
  %runs = epi.reshape %h : tensor<M x N/256 x 128 x f32>
  %magnitude = epi.abs %runs
  %peak = epi.reduce %magnitude {kind = "max", axes = [2]}
  %nonzero = epi.max %peak, 1e-10
  %step = epi.div %nonzero, 448.0
  %units = epi.div %runs, %step
  %rows = epi.reshape %units : tensor<M x N/2 x f32>
  %q = epi.cast %rows {to = f8E4M3FN}
  %scales = epi.reshape %step : tensor<M x N/256 x f32>
  epi.return %q, %scales
}
