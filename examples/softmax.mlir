// A linear layer, then softmax over each row. The bound on N lets a row stay on chip.
epi.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}} {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %top = epi.reduce %acc {kind = "max", axes = [1]}
  %shifted = epi.sub %acc, %top
  %e = epi.exp %shifted
  %total = epi.reduce %e {kind = "sum", axes = [1]}
  %p = epi.div %e, %total
  %y = epi.cast %p {to = bf16}
  epi.return %y
}
