// Samples a token from the softmax of each row of logits, which never reach memory.
epi.func @gumbel_sample(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %temperature: f32,
                        %seed: tensor<i64>, %offset: i64) {
  %wt = epi.transpose %w
  %logits = epi.matmul %x, %wt
  %scaled = epi.div %logits, %temperature
  %uniform = epi.random %logits, %seed, %offset
  %noise = epi.call %uniform {callee = "gumbel"}
  %scores = epi.add %scaled, %noise
  %token = epi.reduce %scores {kind = "argmax", axes = [1]}
  epi.return %token
}

epi.func @gumbel(%u: tensor<ROWS x COLUMNS x f32>) {
  %log = epi.log %u
  %exponential = epi.neg %log
  %twice = epi.log %exponential
  %g = epi.neg %twice
  epi.return %g
}
