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

// -----

// Scales for whole tensors become block scales, so that each term keeps its own.
// CHECK-LABEL: @tensor_scales(
// CHECK: %[[S:.*]] = epi.broadcast %s : tensor<M x ceildiv(K, 128) x f32>
// CHECK: epi.gemm %x, %w, %[[S]], {{.*}} addends = 1
// CHECK-NOT: epi.mul
epi.func @tensor_scales(%x: tensor<M x K x f8E5M2>, %w: tensor<K x N x f8E4M3FN>, %s: tensor<f32>, %t: tensor<f32>,
                        %l: tensor<M x R x f8E5M2>, %b: tensor<R x N x f8E4M3FN>, %u: tensor<f32>, %v: tensor<f32>) {
  %gate = epi.matmul %x, %w
  %gate_s = epi.mul %gate, %s
  %gate_st = epi.mul %gate_s, %t
  %up = epi.matmul %l, %b
  %up_u = epi.mul %up, %u
  %up_uv = epi.mul %up_u, %v
  %y = epi.add %gate_st, %up_uv
  epi.return %y
}
