// A linear layer on MXFP4 operands: a power-of-two scale for each 32 terms, in plain tables.
epi.func @mxfp4_linear(%x: tensor<M x K x f4E2M1FN>, %w: tensor<N x K x f4E2M1FN>,
                       %sx: tensor<M x K/32 x f8E8M0FNU>, %sw: tensor<N x K/32 x f8E8M0FNU>) {
  %wt = epi.transpose %w
  %swt = epi.transpose %sw
  %acc = epi.scaled_matmul %x, %wt, %sx, %swt {block_a = [1, 32], block_b = [32, 1]}
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}
