// A linear layer on MXFP8 operands: a power-of-two scale for each 32 terms, in the blocked layout.
epi.func @mxfp8_linear(%x: tensor<M x K x f8E4M3FN>, %w: tensor<N x K x f8E4M3FN>,
                       %sx: tensor<512*ceildiv(M, 128)*ceildiv(K, 128) x f8E8M0FNU>,
                       %sw: tensor<512*ceildiv(N, 128)*ceildiv(K, 128) x f8E8M0FNU>) {
  %wt = epi.transpose %w
  %acc = epi.scaled_matmul %x, %wt, %sx, %sw {block_a = [1, 32], block_b = [32, 1], scale_layout = "blocked"}
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}
