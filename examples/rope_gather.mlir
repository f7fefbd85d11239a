// Rotary embeddings whose angles are looked up by each token's position.
epi.func @rope_gather(
    %x: tensor<M x K x bf16>,
    %w: tensor<N x K x bf16>,
    %cos_table: tensor<P x 1 x 64 x f32>,
    %sin_table: tensor<P x 1 x 64 x f32>,
    %positions: tensor<M x i32>
) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %cos = epi.gather %cos_table, %positions
  %sin = epi.gather %sin_table, %positions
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
