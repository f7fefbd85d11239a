// Q, K and V from one weight, with RMSNorm and RoPE on each head of Q and K.
// K and V go to their slots in paged caches, so call it with `out=(None, keys, values)`.
// A slot of -1, as for a padding token, writes nothing.
epi.func @norm_and_rotate(%x: tensor<M x H x 128 x f32>, %gain: tensor<128 x bf16>,
                          %cos: tensor<M x 1 x 64 x f32>, %sin: tensor<M x 1 x 64 x f32>) {
  %square = epi.mul %x, %x
  %power = epi.reduce %square {kind = "mean", axes = [2]}
  %safe = epi.add %power, 1e-6
  %inverse = epi.rsqrt %safe
  %unit = epi.mul %x, %inverse
  %normed = epi.mul %unit, %gain
  %a, %b = epi.split %normed {axis = 2}
  %ac = epi.mul %a, %cos
  %bs = epi.mul %b, %sin
  %low = epi.sub %ac, %bs
  %bc = epi.mul %b, %cos
  %as = epi.mul %a, %sin
  %high = epi.add %bc, %as
  %rotated = epi.concat %low, %high {axis = 2}
  %y = epi.cast %rotated {to = bf16}
  epi.return %y
}

epi.func @qkv(%x: tensor<M x K x bf16>, %w: tensor<6144 x K x bf16>,
              %q_gain: tensor<128 x bf16>, %k_gain: tensor<128 x bf16>,
              %cos: tensor<M x 1 x 64 x f32>, %sin: tensor<M x 1 x 64 x f32>, %slot: tensor<M x i64>,
              %keys: tensor<S x 8 x 128 x bf16>, %values: tensor<S x 8 x 128 x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %heads = epi.reshape %acc : tensor<M x 48 x 128 x f32>
  %q0, %k0, %v0 = epi.split %heads {axis = 1, sizes = [32, 8, 8]}
  %q = epi.call %q0, %q_gain, %cos, %sin {callee = "norm_and_rotate"}
  %k = epi.call %k0, %k_gain, %cos, %sin {callee = "norm_and_rotate"}
  %v = epi.cast %v0 {to = bf16}
  %new_keys = epi.scatter %keys, %slot, %k
  %new_values = epi.scatter %values, %slot, %v
  epi.return %q, %new_keys, %new_values
}
