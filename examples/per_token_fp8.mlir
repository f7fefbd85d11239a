// A linear layer quantised to fp8, with an f32 scale for each row.
epi.func @per_token_fp8(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}} {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %magnitude = epi.abs %acc
  %peak = epi.reduce %magnitude {kind = "max", axes = [1]}
  %nonzero = epi.max %peak, 1e-10
  %step = epi.div %nonzero, 448.0
  %units = epi.div %acc, %step
  %q = epi.cast %units {to = f8E4M3FN}
  epi.return %q, %step
}
