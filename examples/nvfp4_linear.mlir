// A linear layer on NVFP4 operands: an fp8 scale for each 16 terms, in the blocked layout.
epi.func @nvfp4_linear(%x: tensor<M x K x f4E2M1FN>, %w: tensor<N x K x f4E2M1FN>,
                       %sx: tensor<512*ceildiv(M, 128)*ceildiv(K, 64) x f8E4M3FN>,
                       %sw: tensor<512*ceildiv(N, 128)*ceildiv(K, 64) x f8E4M3FN>, %tensor_scale: f32) {
  %wt = epi.transpose %w
  %acc = epi.scaled_matmul %x, %wt, %sx, %sw {block_a = [1, 16], block_b = [16, 1], scale_layout = "blocked"}
  %scaled = epi.mul %acc, %tensor_scale
  %y = epi.cast %scaled {to = bf16}
  epi.return %y
}
