// RUN: fgc-opt %s --split-input-file -p 'contract-outputs' | filecheck %s

// CHECK-LABEL: @stacked(
// CHECK: parts = {matmuls = 1, splits = [{count = 2, run = N/2}]}
epi.func @stacked(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %p, %q = epi.split %acc {axis = 1}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @interleaved(
// CHECK: parts = {matmuls = 1, splits = [{count = 2, run = 1}]}
epi.func @interleaved(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/2 x 2 x f32>
  %p, %q = epi.split %g {axis = 2}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @halves_of_a_head(
// CHECK: parts = {matmuls = 1, splits = [{count = 2, run = 64}]}
epi.func @halves_of_a_head(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/128 x 128 x f32>
  %p, %q = epi.split %g {axis = 2}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @four_gates(
// CHECK: parts = {matmuls = 1, splits = [{count = 4, run = N/4}]}
epi.func @four_gates(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %i, %f, %g, %o = epi.split %acc {axis = 1}
  %a = epi.mul %i, %g
  %b = epi.mul %f, %o
  epi.return %a, %b
}

// -----

// CHECK-LABEL: @shared_a(
// CHECK: %acc = epi.matmul %x, %w {parts = {matmuls = 2, splits = []}}
// CHECK: %up = epi.matmul %x, %v {parts = {matmuls = 2, splits = []}}
epi.func @shared_a(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %v: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %up = epi.matmul %x, %v
  %y = epi.mul %acc, %up
  epi.return %y
}

// -----

// CHECK-LABEL: @different_a(
// CHECK-NOT: parts
// CHECK: epi.return
epi.func @different_a(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %z: tensor<M x K x bf16>) {
  %acc = epi.matmul %x, %w
  %up = epi.matmul %z, %w
  %y = epi.mul %acc, %up
  epi.return %y
}

// -----

// Rows half the matrix apart never meet in a thread.
// CHECK-LABEL: @split_rows(
// CHECK-NOT: parts
// CHECK: epi.return
epi.func @split_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %p, %q = epi.split %acc {axis = 0}
  %y = epi.mul %p, %q
  epi.return %y
}
