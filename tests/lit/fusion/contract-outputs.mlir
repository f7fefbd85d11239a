// RUN: fgc-opt %s --split-input-file -p contract-outputs | filecheck %s

// CHECK-LABEL: @stacked(
// CHECK-NEXT: %p, %q = epi.gemm %x, %w {columns = #fgc.index<(part mod 2, n)>} : tensor<M x N/2 x f32>, tensor<M x N/2 x f32>
// CHECK-NEXT: %y = epi.mul %p, %q
epi.func @stacked(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %p, %q = epi.split %acc {axis = 1}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @interleaved(
// CHECK-NEXT: %[[EVEN:.*]], %[[ODD:.*]] = epi.gemm %x, %w {columns = #fgc.index<(n, part mod 2)>}
// CHECK-NEXT: %p = epi.reshape %[[EVEN]] : tensor<M x N/2 x 1 x f32>
// CHECK-NEXT: %q = epi.reshape %[[ODD]] : tensor<M x N/2 x 1 x f32>
// CHECK-NEXT: %y = epi.mul %p, %q
epi.func @interleaved(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/2 x 2 x f32>
  %p, %q = epi.split %g {axis = 2}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @halves_of_a_head(
// CHECK-NEXT: epi.gemm %x, %w {columns = #fgc.index<(n floordiv 64, part mod 2, n mod 64)>}
// CHECK-NOT:  epi.split
// CHECK:      epi.return
epi.func @halves_of_a_head(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/128 x 128 x f32>
  %p, %q = epi.split %g {axis = 2}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @four_gates(
// CHECK-NEXT: %i, %f, %g, %o = epi.gemm %x, %w {columns = #fgc.index<(part mod 4, n)>}
epi.func @four_gates(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %i, %f, %g, %o = epi.split %acc {axis = 1}
  %a = epi.mul %i, %g
  %b = epi.mul %f, %o
  epi.return %a, %b
}

// -----

// An op between the matmul and the split sees the parts joined again.
// CHECK-LABEL: @bias_first(
// CHECK-NEXT: %[[P:.*]], %[[Q:.*]] = epi.gemm %x, %w {columns = #fgc.index<(part mod 2, n)>}
// CHECK-NEXT: %[[WHOLE:.*]] = epi.join_columns %[[P]], %[[Q]] {columns = #fgc.index<(part mod 2, n)>} : tensor<M x N x f32>
// CHECK-NEXT: %z = epi.add %[[WHOLE]], %b
// CHECK-NEXT: %p, %q = epi.split %z
epi.func @bias_first(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>) {
  %acc = epi.matmul %x, %w
  %z = epi.add %acc, %b
  %p, %q = epi.split %z {axis = 1}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @shared_a(
// CHECK-NEXT: %acc, %up = epi.gemm %x, %w, %v : tensor<M x N x f32>, tensor<M x N x f32>
// CHECK-NEXT: %y = epi.mul %acc, %up
epi.func @shared_a(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %v: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %up = epi.matmul %x, %v
  %y = epi.mul %acc, %up
  epi.return %y
}

// -----

// What the second B needs moves above the GEMM.
// CHECK-LABEL: @later_b(
// CHECK-NEXT: %vt = epi.transpose %v
// CHECK-NEXT: %acc, %up = epi.gemm %x, %w, %vt
epi.func @later_b(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %v: tensor<N x K x bf16>) {
  %acc = epi.matmul %x, %w
  %vt = epi.transpose %v
  %up = epi.matmul %x, %vt
  %y = epi.mul %acc, %up
  epi.return %y
}

// -----

// CHECK-LABEL: @different_a(
// CHECK-NEXT: %acc = epi.matmul %x, %w
// CHECK-NEXT: %up = epi.matmul %z, %w
epi.func @different_a(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %z: tensor<M x K x bf16>) {
  %acc = epi.matmul %x, %w
  %up = epi.matmul %z, %w
  %y = epi.mul %acc, %up
  epi.return %y
}

// -----

// Rows half the matrix apart never meet in a thread.
// CHECK-LABEL: @split_rows(
// CHECK-NEXT: %acc = epi.matmul %x, %w
// CHECK-NEXT: %p, %q = epi.split %acc {axis = 0}
epi.func @split_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %p, %q = epi.split %acc {axis = 0}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CUTLASS's SM100 epilogue has one accumulator.
// CHECK-LABEL: @one_accumulator(
// CHECK-NEXT: %acc = epi.matmul %x, %w
// CHECK-NEXT: %p, %q = epi.split %acc {axis = 1}
epi.func @one_accumulator(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {target = "sm_100a", backend = "evt"} {
  %acc = epi.matmul %x, %w
  %p, %q = epi.split %acc {axis = 1}
  %y = epi.mul %p, %q
  epi.return %y
}
