// Q and K are each normalised over heads of 128 columns, which no tile holds beside three accumulators.
// Each gets a row kernel, and each kernel blames its own reduction. With the tile pinned, nothing is built.
// RUN: fgc explain %s --arch sm_90a --schedule tile_m=128,tile_n=192,pingpong=false | filecheck %s

// CHECK: @qkv: 3 kernels for sm_90a
// CHECK: kernel 0: GEMM
// CHECK: matmul %x by %w, 3 parts in runs of 1024
epi.func @qkv(%x: tensor<M x K x bf16>, %w: tensor<K x 3072 x bf16>) {
  %acc = epi.matmul %x, %w
  %q0, %q1, %k0 = epi.split %acc {axis = 1}
  %q2 = epi.concat %q0, %q1 {axis = 1}

  // CHECK:      kernel 1: rows over m = 16*M, n = 128
  // CHECK-NEXT: boundary epi.reduce on line [[# @LINE + 3]]: a reduction of 128 columns beside 3 accumulators needs tile_n = 384; the limit is 256
  %q_heads = epi.reshape %q2 : tensor<M x 16 x 128 x f32>
  %q_square = epi.mul %q_heads, %q_heads
  %q_power = epi.reduce %q_square {kind = "mean", axes = [2]}
  %q_inverse = epi.rsqrt %q_power
  %q = epi.mul %q_heads, %q_inverse

  // CHECK:      kernel 2: rows over m = 8*M, n = 128
  // CHECK-NEXT: boundary epi.reduce on line [[# @LINE + 3]]: a reduction of 128 columns beside 3 accumulators needs tile_n = 384; the limit is 256
  %k_heads = epi.reshape %k0 : tensor<M x 8 x 128 x f32>
  %k_square = epi.mul %k_heads, %k_heads
  %k_power = epi.reduce %k_square {kind = "mean", axes = [2]}
  %k_inverse = epi.rsqrt %k_power
  %k = epi.mul %k_heads, %k_inverse
  epi.return %q, %k
}
