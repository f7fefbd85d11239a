// A kernel's boundary names the op that did not fuse, and its line. For a size it gives the value and the limit.
// RUN: fgc-opt %s --split-input-file -p group-local-reduce,contract-outputs,partition-kernels | filecheck %s

// 272 is the least multiple of both 17 and 16.
// CHECK-LABEL: @odd_groups(
// CHECK: boundary = "epi.reduce on line [[# @LINE + 4]]: a reduction of 17 columns needs tile_n = 272; the limit is 256"
epi.func @odd_groups(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/17 x 17 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @odd_rows(
// CHECK: boundary = "epi.reduce on line [[# @LINE + 4]]: a reduction of 80 rows needs a tile_m that is a multiple of 80; the choices are 64, 128, 192 or 256"
epi.func @odd_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/80 x 80 x N x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @large_blocks(
// CHECK: boundary = "epi.reduce on line [[# @LINE + 4]]: a reduction of 256 x 256 elements needs tile_n = 256; the limit is 208 with tile_m = 256"
epi.func @large_blocks(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/256 x 256 x N/256 x 256 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1, 3]}
  epi.return %r
}

// -----

// CHECK-LABEL: @beside_accumulators(
// CHECK: boundary = "epi.reduce on line [[# @LINE + 6]]: a reduction of 192 columns beside 2 accumulators needs tile_n = 384; the limit is 256"
epi.func @beside_accumulators(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %p, %q = epi.split %acc {axis = 1}
  %h = epi.mul %p, %q
  %g = epi.reshape %h : tensor<M x N/384 x 192 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @beside_a_reduction(
// CHECK: boundary = "epi.reduce on line [[# @LINE + 6]]: a reduction of 128 columns beside the earlier reductions needs tile_n = 384; the limit is 256"
epi.func @beside_a_reduction(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/96 x 96 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  %h = epi.reshape %acc : tensor<M x N/128 x 128 x f32>
  %s = epi.reduce %h {kind = "sum", axes = [2]}
  epi.return %r, %s
}

// -----

// A cluster holds only whole rows, so it does not raise this limit.
// CHECK-LABEL: @symbolic_groups(
// CHECK: boundary = "epi.reduce on line [[# @LINE + 4]]: a reduction of N/2 columns has no literal size or bound; the limit is 256 columns"
epi.func @symbolic_groups(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x 2 x N/2 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @odd_runs(
// CHECK: boundary = "epi.split on line [[# @LINE + 4]]: a GEMM with 2 accumulators (2 parts in runs of 37) needs tile_n = 1184; the limit is 256"
epi.func @odd_runs(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/74 x 74 x f32>
  %p, %q = epi.split %g {axis = 2}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @many_values(
// CHECK: boundary = "epi.concat on line [[# @LINE + 4]]: it makes 72 values from each element; the limit is 64"
epi.func @many_values(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %a = epi.concat %acc, %acc, %acc, %acc, %acc, %acc, %acc, %acc, %acc {axis = 1}
  %y = epi.concat %a, %a, %a, %a, %a, %a, %a, %a {axis = 1}
  epi.return %y
}

// -----

// CHECK-LABEL: @wide_elements(
// CHECK: boundary = "epi.cast on line [[# @LINE + 3]]: i64 has 64 bits; this target's epilogue stores 8 to 32"
epi.func @wide_elements(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {target = "sm_100a", backend = "evt"} {
  %acc = epi.matmul %x, %w
  %y = epi.cast %acc {to = i64}
  epi.return %y
}

// -----

// CHECK-LABEL: @split_rows(
// CHECK: boundary = "epi.split on line [[# @LINE + 3]]: only a GEMM's columns can be split within a kernel"
epi.func @split_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %p, %q = epi.split %acc {axis = 0}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @across_heads(
// CHECK: boundary = "epi.reduce on line [[# @LINE + 4]]: its groups are not runs of adjacent rows and columns"
epi.func @across_heads(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/64 x 64 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @symmetrised(
// CHECK: boundary = "epi.add on line [[# @LINE + 4]]: its operands lie in different threads"
epi.func @symmetrised(%x: tensor<M x K x bf16>, %w: tensor<K x M x bf16>) {
  %acc = epi.matmul %x, %w
  %t = epi.transpose %acc
  %y = epi.add %acc, %t
  epi.return %y
}

// -----

// CHECK-LABEL: @odd_reshape(
// CHECK: boundary = "epi.reshape on line [[# @LINE + 3]]: the axes N x M are not whole factors of the kernel's M x N"
epi.func @odd_reshape(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %y = epi.reshape %acc : tensor<N x M x f32>
  epi.return %y
}

// -----

// CHECK-LABEL: @permuted(
// CHECK: boundary = "epi.gather on line [[# @LINE + 3]]: its table's rows lie in other threads"
epi.func @permuted(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %order: tensor<P x i32>) {
  %acc = epi.matmul %x, %w
  %y = epi.gather %acc, %order
  epi.return %y
}

// -----

// CHECK-LABEL: @blocked_then_used(
// CHECK: boundary = "epi.to_blocked on line [[# @LINE + 3]]: it moves elements between threads"
epi.func @blocked_then_used(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %b = epi.to_blocked %acc
  %y = epi.exp %b
  epi.return %y
}

// -----

// CHECK-LABEL: @new_axis(
// CHECK: boundary = "epi.add on line [[# @LINE + 3]]: it broadcasts along an axis of P, which the GEMM lacks"
epi.func @new_axis(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<P x 1 x 1 x f32>) {
  %acc = epi.matmul %x, %w
  %y = epi.add %acc, %b
  epi.return %y
}
