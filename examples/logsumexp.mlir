// The log of each row's softmax denominator. The logits are never stored.
epi.func @logsumexp(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %total = epi.reduce %acc {kind = "logsumexp", axes = [1]}
  %y = epi.reshape %total : tensor<M x f32>
  epi.return %y
}
