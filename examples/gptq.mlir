// int4 weights as GPTQ stores them: eight to a word along K, with a scale and a zero for each 128 terms.
// The zeros go eight to a word along N, and are stored less one.
epi.func @gptq(%x: tensor<M x K x f16>, %qweight: tensor<K/8 x N x i32>,
               %qzeros: tensor<K/128 x N/8 x i32>, %scales: tensor<K/128 x N x f16>) {
  %none = epi.constant {value = 0}
  %eight = epi.broadcast %none : tensor<8 x i32>
  %place = epi.iota %eight {axis = 0}
  %across = epi.mul %place, 4
  %down = epi.reshape %across : tensor<8 x 1 x i32>

  %words = epi.reshape %qweight : tensor<K/8 x 1 x N x i32>
  %shifted = epi.shr %words, %down
  %nibbles = epi.and %shifted, 15
  %q = epi.reshape %nibbles : tensor<K/128 x 128 x N x i32>

  %zero_words = epi.reshape %qzeros : tensor<K/128 x N/8 x 1 x i32>
  %zero_shifted = epi.shr %zero_words, %across
  %stored = epi.add %zero_shifted, 1
  %zero_nibbles = epi.and %stored, 15
  %zeros = epi.reshape %zero_nibbles : tensor<K/128 x 1 x N x i32>

  %centred = epi.sub %q, %zeros
  %scale = epi.reshape %scales : tensor<K/128 x 1 x N x f16>
  %scaled = epi.mul %centred, %scale
  %flat = epi.reshape %scaled : tensor<K x N x f32>
  %w = epi.cast %flat {to = f16}
  %acc = epi.matmul %x, %w
  %y = epi.cast %acc {to = f16}
  epi.return %y
}
