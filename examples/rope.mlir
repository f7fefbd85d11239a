// A projection with rotary embeddings, which pair the two halves of each head of 128.
epi.func @rope(
    %x: tensor<M x K x bf16>,
    %w: tensor<N x K x bf16>,
    %cos: tensor<M x 1 x 64 x f32>,
    %sin: tensor<M x 1 x 64 x f32>
) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %heads = epi.reshape %acc : tensor<M x N/128 x 128 x f32>
  %a, %b = epi.split %heads {axis = 2}
  %acos = epi.mul %a, %cos
  %bsin = epi.mul %b, %sin
  %low = epi.sub %acos, %bsin
  %bcos = epi.mul %b, %cos
  %asin = epi.mul %a, %sin
  %high = epi.add %bcos, %asin
  %turned = epi.concat %low, %high {axis = 2}
  %flat = epi.reshape %turned : tensor<M x N x f32>
  %y = epi.cast %flat {to = bf16}
  epi.return %y
}
