// Each token's cross-entropy loss, in f32. The logits are never stored.
epi.func @cross_entropy(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %target: tensor<M x i32>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %total = epi.reduce %acc {kind = "logsumexp", axes = [1]}
  %column = epi.iota %acc {axis = 1}
  %wanted = epi.reshape %target : tensor<M x 1 x i32>
  %hit = epi.cmp %column, %wanted {pred = "eq"}
  %only = epi.select %hit, %acc, 0.0
  %logit = epi.reduce %only {kind = "sum", axes = [1]}
  %loss = epi.sub %total, %logit
  %y = epi.reshape %loss : tensor<M x f32>
  epi.return %y
}
