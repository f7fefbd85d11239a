// RUN: fgc-opt %s --split-input-file -p hoist-slices,fuse-operands | filecheck %s

// CHECK-LABEL: @ranges(
// CHECK-NEXT: %rows = epi.gather %x, %token {in_operand = true}
// CHECK-NEXT: %[[FIRST:.*]] = epi.slice %w {axis = -1, start = 0, stop = 64, in_operand = true}
// CHECK-NEXT: epi.matmul %rows, %[[FIRST]]
// CHECK:      %[[REST:.*]] = epi.slice %w {axis = -1, start = 64, stop = N, in_operand = true}
// CHECK-NEXT: epi.matmul %rows, %[[REST]]
epi.func @ranges(%x: tensor<T x K x bf16>, %token: tensor<M x i32>, %w: tensor<K x N x bf16>) {
  %rows = epi.gather %x, %token
  %acc = epi.matmul %rows, %w
  %p, %q = epi.split %acc {axis = 1, sizes = [64, N - 64]}
  epi.return %p, %q
}

// -----

// A gathered row of this table would not be contiguous.
// CHECK-LABEL: @strided(
// CHECK-NOT: in_operand
epi.func @strided(%x: tensor<K x T x bf16>, %token: tensor<M x i32>, %w: tensor<K x N x bf16>) {
  %xt = epi.transpose %x
  %rows = epi.gather %xt, %token
  %acc = epi.matmul %rows, %w
  epi.return %acc
}
