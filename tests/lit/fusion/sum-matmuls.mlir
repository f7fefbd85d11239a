// RUN: fgc-opt %s --split-input-file -p sum-matmuls | filecheck %s

// The scaled term goes first, and the bias is added afterwards.
// CHECK-LABEL: @with_a_bias(
// CHECK-NEXT: %[[SUM:.*]] = epi.gemm %x, %w, %l, %b, %s {addends = 1, factor = -1.0, scaled = true}
// CHECK-NEXT: %y = epi.add %[[SUM]], %bias
epi.func @with_a_bias(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %bias: tensor<N x f32>,
                      %l: tensor<M x R x bf16>, %b: tensor<R x N x bf16>, %s: f32) {
  %base = epi.matmul %x, %w
  %z = epi.add %base, %bias
  %delta = epi.matmul %l, %b
  %scaled = epi.mul %delta, %s
  %y = epi.sub %z, %scaled
  epi.return %y
}

// -----

// CHECK-LABEL: @needed_alone(
// CHECK-NOT: epi.gemm
epi.func @needed_alone(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>,
                       %l: tensor<M x R x bf16>, %b: tensor<R x N x bf16>) {
  %base = epi.matmul %x, %w
  %delta = epi.matmul %l, %b
  %y = epi.add %base, %delta
  epi.return %y, %delta
}
