// A linear layer with a LoRA adapter of rank R: x W + 2 (x A) B.
epi.func @lora(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>,
               %a: tensor<R x K x bf16>, %b: tensor<N x R x bf16>) {
  %wt = epi.transpose %w
  %at = epi.transpose %a
  %bt = epi.transpose %b
  %base = epi.matmul %x, %wt
  %xa = epi.matmul %x, %at
  %low = epi.cast %xa {to = bf16}
  %delta = epi.matmul %low, %bt
  %scaled = epi.mul %delta, 2.0
  %sum = epi.add %base, %scaled
  %y = epi.cast %sum {to = bf16}
  epi.return %y
}
