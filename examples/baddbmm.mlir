// alpha * a b + beta * c for each batch, with alpha and beta given at the call.
epi.func @baddbmm(
    %a: tensor<B x M x K x bf16>,
    %b: tensor<B x K x N x bf16>,
    %c: tensor<B x M x N x bf16>,
    %alpha: f32,
    %beta: f32
) {
  %acc = epi.matmul %a, %b
  %new = epi.mul %acc, %alpha
  %old = epi.mul %c, %beta
  %sum = epi.add %new, %old
  %y = epi.cast %sum {to = bf16}
  epi.return %y
}
