// A mixture of experts' router: each token's 8 best experts, and their weights.
epi.func @router(%x: tensor<M x K x bf16>, %w: tensor<128 x K x bf16>) {
  %wt = epi.transpose %w
  %logits = epi.matmul %x, %wt
  %best, %experts = epi.topk %logits {k = 8}
  %weights = epi.softmax %best {axis = -1}
  epi.return %weights, %experts
}
