// RUN: fgc-opt %s --split-input-file -p analyze-broadcast,analyze-broadcast | filecheck %s
// The second run finds nothing to do.

// An operand of the result's shape needs no broadcast.
// CHECK-LABEL: @kinds(
// CHECK:      %[[S:.*]] = epi.broadcast %s {kind = "scalar"} : tensor<M x N x f32>
// CHECK-NEXT: %a = epi.mul %acc, %[[S]]
// CHECK-NEXT: %[[ROW:.*]] = epi.broadcast %row {kind = "row", index = #fgc.index<d1>} : tensor<M x N x f32>
// CHECK-NEXT: %b = epi.add %a, %[[ROW]]
// CHECK-NEXT: %[[COLUMN:.*]] = epi.broadcast %column {kind = "column", index = #fgc.index<d0, ()>}
// CHECK-NEXT: %c = epi.mul %[[COLUMN]], %b
// CHECK-NEXT: %d = epi.add %c, %full
epi.func @kinds(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32, %row: tensor<N x f32>, %column: tensor<M x 1 x f32>, %full: tensor<M x N x f32>) {
  %acc = epi.matmul %x, %w
  %a = epi.mul %acc, %s
  %b = epi.add %a, %row
  %c = epi.mul %column, %b
  %d = epi.add %c, %full
  epi.return %d
}

// -----

// CHECK-LABEL: @batched(
// CHECK: epi.broadcast %s {kind = "column", index = #fgc.index<d0, (), ()>} : tensor<B x M x N x f32>
// CHECK: epi.broadcast %row {kind = "general", index = #fgc.index<d0, (), d2>}
// CHECK: epi.broadcast %column {kind = "column", index = #fgc.index<d0, d1, ()>}
epi.func @batched(%x: tensor<B x M x K x bf16>, %w: tensor<K x N x bf16>, %s: tensor<B x 1 x 1 x f32>, %row: tensor<B x 1 x N x f32>, %column: tensor<B x M x 1 x f32>) {
  %acc = epi.matmul %x, %w
  %a = epi.mul %acc, %s
  %b = epi.add %a, %row
  %c = epi.add %b, %column
  epi.return %c
}

// -----

// The gain follows the head, which is the result's axis 1.
// CHECK-LABEL: @per_head(
// CHECK: epi.broadcast %gain {kind = "column", index = #fgc.index<d1, ()>} : tensor<M x N/64 x 64 x f32>
epi.func @per_head(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %gain: tensor<N/64 x 1 x f32>) {
  %acc = epi.matmul %x, %w
  %heads = epi.reshape %acc : tensor<M x N/64 x 64 x f32>
  %y = epi.mul %heads, %gain
  epi.return %y
}

// -----

// A kind speaks of the result's axes, whichever of the GEMM's they are.
// CHECK-LABEL: @transposed(
// CHECK: epi.broadcast %b {kind = "row", index = #fgc.index<d1>} : tensor<N x M x f32>
epi.func @transposed(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<M x f32>) {
  %acc = epi.matmul %x, %w
  %t = epi.transpose %acc
  %y = epi.add %t, %b
  epi.return %y
}

// -----

// Work on the vector stays before its broadcast, which two ops share. Scalars alone need none.
// CHECK-LABEL: @shared(
// CHECK:      %e = epi.exp %b : tensor<N x f32>
// CHECK-NEXT: %t = epi.mul %s, %s : f32
// CHECK-NEXT: %[[ROW:.*]] = epi.broadcast %e
// CHECK-NEXT: %y = epi.add %acc, %[[ROW]]
// CHECK-NEXT: %z = epi.mul %y, %[[ROW]]
epi.func @shared(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>, %s: f32) {
  %acc = epi.matmul %x, %w
  %e = epi.exp %b
  %t = epi.mul %s, %s
  %y = epi.add %acc, %e
  %z = epi.mul %y, %e
  epi.return %z, %t
}

// -----

// Both operands may grow, and each keeps its element type.
// CHECK-LABEL: @outer(
// CHECK-NEXT: epi.broadcast %column {{.*}} : tensor<M x N x i8>
// CHECK-NEXT: epi.broadcast %row {{.*}} : tensor<M x N x f16>
epi.func @outer(%column: tensor<M x 1 x i8>, %row: tensor<N x f16>) {
  %y = epi.mul %column, %row
  epi.return %y
}
