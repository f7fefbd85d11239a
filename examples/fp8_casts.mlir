// A matrix in fp8 blocks of 1 x 128, and its transpose likewise, in one pass.
// A matmul with K = 0 gives zeros and takes no time. What follows from it runs in tiles.
epi.func @fp8_casts(%x: tensor<M x N x bf16>) {
  %one = epi.cast 1.0 {to = f8E4M3FN}
  %a = epi.broadcast %one : tensor<M x 0 x f8E4M3FN>
  %b = epi.broadcast %one : tensor<0 x N x f8E4M3FN>
  %zeros = epi.matmul %a, %b
  %v = epi.sub %x, %zeros

  %rows = epi.reshape %v : tensor<M x N/128 x 128 x f32>
  %row_magnitude = epi.abs %rows
  %row_peak = epi.reduce %row_magnitude {kind = "max", axes = [2]}
  %row_nonzero = epi.max %row_peak, 1e-10
  %row_scales = epi.div %row_nonzero, 448.0
  %row_factor = epi.recip %row_scales
  %row_units = epi.mul %rows, %row_factor
  %q = epi.cast %row_units {to = f8E4M3FN}

  %columns = epi.reshape %v : tensor<M/128 x 128 x N x f32>
  %column_magnitude = epi.abs %columns
  %column_peak = epi.reduce %column_magnitude {kind = "max", axes = [1]}
  %column_nonzero = epi.max %column_peak, 1e-10
  %column_scales = epi.div %column_nonzero, 448.0
  %column_factor = epi.recip %column_scales
  %column_units = epi.mul %columns, %column_factor
  %flat = epi.reshape %column_units : tensor<M x N x f32>
  %transposed = epi.transpose %flat
  %qt = epi.cast %transposed {to = f8E4M3FN}
  epi.return %q, %row_scales, %qt, %column_scales
}
