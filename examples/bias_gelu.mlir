// A linear layer with a bias and the tanh form of GELU.
epi.func @bias_gelu(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %b: tensor<N x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %z = epi.add %acc, %b
  %act = epi.gelu %z {approximate = "tanh"}
  %y = epi.cast %act {to = bf16}
  epi.return %y
}
