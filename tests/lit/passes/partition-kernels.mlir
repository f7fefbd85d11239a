// RUN: fgc-opt %s --split-input-file -p 'partition-kernels' | filecheck %s

// CHECK-LABEL: @fused(
// CHECK-SAME: kernels = ["gemm"]
// CHECK-NEXT: epi.matmul %x, %w {kernel = 0}
// CHECK-NEXT: epi.add %acc, %b {kernel = 0}
epi.func @fused(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>) {
  %acc = epi.matmul %x, %w
  %y = epi.add %acc, %b
  epi.return %y
}

// -----

// CHECK-LABEL: @chained(
// CHECK-SAME: kernels = ["gemm", "gemm"]
// CHECK: epi.cast %acc {to = bf16, kernel = 0, spill = true}
// CHECK: epi.matmul %h, %v {kernel = 1, cut = "a matmul reads its operands from memory"}
epi.func @chained(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %v: tensor<N x P x bf16>) {
  %acc = epi.matmul %x, %w
  %h = epi.cast %acc {to = bf16}
  %y = epi.matmul %h, %v
  epi.return %y
}

// -----

// CHECK-LABEL: @wide_rows(
// CHECK-SAME: kernels = ["gemm", "rows"]
// CHECK: epi.matmul %x, %w {kernel = 0, spill = true}
// CHECK: epi.reduce {{.*}}cut = "its groups span several tiles, whose partial results are then combined"
// CHECK: epi.sub %acc, %r {kernel = 1
epi.func @wide_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

// A value that is returned anyway is read from there.
// CHECK-LABEL: @result_as_workspace(
// CHECK-SAME: kernels = ["gemm", "rows"]
// CHECK-NOT: spill
// CHECK: epi.return
epi.func @result_as_workspace(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y, %acc
}

// -----

// CHECK-LABEL: @split_rows(
// CHECK-SAME: kernels = ["gemm", "rows"]
// CHECK: epi.split {{.*}}cut = "only a GEMM's columns can be split within a kernel"
epi.func @split_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %p, %q = epi.split %acc {axis = 0}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @odd_runs(
// CHECK-SAME: kernels = ["gemm", "rows"]
// CHECK: epi.split {{.*}}cut = "no tile holds 2 more parts in runs of 37 columns"
epi.func @odd_runs(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/74 x 74 x f32>
  %p, %q = epi.split %g {axis = 2}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @across_heads(
// CHECK-SAME: kernels = ["gemm", "rows"]
// CHECK: epi.reduce {{.*}}cut = "its groups are not runs of neighbouring rows and columns"
epi.func @across_heads(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/64 x 64 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @odd_groups(
// CHECK-SAME: kernels = ["gemm", "rows"]
// CHECK: epi.reduce {{.*}}cut = "no tile holds its groups of 1 x 17"
epi.func @odd_groups(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/17 x 17 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @symmetrised(
// CHECK-SAME: kernels = ["gemm", "rows"]
// CHECK: epi.add {{.*}}cut = "its operands lie in different threads"
epi.func @symmetrised(%x: tensor<M x K x bf16>, %w: tensor<K x M x bf16>) {
  %acc = epi.matmul %x, %w
  %t = epi.transpose %acc
  %y = epi.add %acc, %t
  epi.return %y
}

// -----

// CHECK-LABEL: @odd_reshape(
// CHECK-SAME: kernels = ["gemm", "rows"]
// CHECK: epi.reshape {{.*}}cut = "its axes are not whole factors of the kernel's"
epi.func @odd_reshape(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %y = epi.reshape %acc : tensor<N x M x f32>
  epi.return %y
}

// -----

// CHECK-LABEL: @permuted(
// CHECK-SAME: kernels = ["gemm", "rows"]
// CHECK: epi.gather {{.*}}cut = "it moves elements between threads"
epi.func @permuted(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %order: tensor<P x i32>) {
  %acc = epi.matmul %x, %w
  %y = epi.gather %acc, %order
  epi.return %y
}

// -----

// CHECK-LABEL: @outer_product(
// CHECK-SAME: kernels = ["gemm", "rows"]
// CHECK: epi.add {{.*}}cut = "its result has axes that the kernel lacks"
epi.func @outer_product(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<P x 1 x 1 x f32>) {
  %acc = epi.matmul %x, %w
  %y = epi.add %acc, %b
  epi.return %y
}

// -----

// CHECK-LABEL: @two_products(
// CHECK-SAME: kernels = ["gemm", "gemm"]
// CHECK: epi.add %acc, %other {kernel = 1, cut = "its operands come from two kernels"}
epi.func @two_products(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %z: tensor<M x K x bf16>) {
  %acc = epi.matmul %x, %w
  %other = epi.matmul %z, %w
  %y = epi.add %acc, %other
  epi.return %y
}
