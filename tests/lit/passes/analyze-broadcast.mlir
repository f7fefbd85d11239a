// RUN: fgc-opt %s --split-input-file -p 'analyze-broadcast' | filecheck %s

// CHECK-LABEL: @kinds(
// CHECK: %acc = epi.matmul %x, %w {factors = ["m", "n"]}
// CHECK: %a = {{.*}} broadcast = ["tile", "scalar"]
// CHECK: %b = {{.*}} broadcast = ["tile", "row"]
// CHECK: %c = {{.*}} broadcast = ["column", "tile"]
// CHECK: %d = {{.*}} broadcast = ["tile", "tile"]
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
// CHECK: %acc = epi.matmul %x, %w {factors = ["b", "m", "n"]}
// CHECK: %a = {{.*}} broadcast = ["tile", "batch"]
// CHECK: %b = {{.*}} broadcast = ["tile", "batch row"]
// CHECK: %c = {{.*}} broadcast = ["tile", "batch column"]
epi.func @batched(%x: tensor<B x M x K x bf16>, %w: tensor<K x N x bf16>, %s: tensor<B x 1 x 1 x f32>, %row: tensor<B x 1 x N x f32>, %column: tensor<B x M x 1 x f32>) {
  %acc = epi.matmul %x, %w
  %a = epi.mul %acc, %s
  %b = epi.add %a, %row
  %c = epi.add %b, %column
  epi.return %c
}

// -----

// A reshape splits n into the head, n / 64, and the place within it, n % 64.
// CHECK-LABEL: @per_head(
// CHECK: %heads = epi.reshape %acc {factors = ["m", [["n", 64, N/64]], [["n", 1, 64]]]}
// CHECK: %y = {{.*}} broadcast = ["tile", "grouped row"]
epi.func @per_head(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %gain: tensor<N/64 x 1 x f32>) {
  %acc = epi.matmul %x, %w
  %heads = epi.reshape %acc : tensor<M x N/64 x 64 x f32>
  %y = epi.mul %heads, %gain
  epi.return %y
}

// -----

// Kinds speak of the product's axes: after a transpose, a trailing vector has a value for each m.
// CHECK-LABEL: @transposed(
// CHECK: %t = epi.transpose %acc {factors = ["n", "m"]}
// CHECK: %y = {{.*}} broadcast = ["tile", "column"]
epi.func @transposed(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<M x f32>) {
  %acc = epi.matmul %x, %w
  %t = epi.transpose %acc
  %y = epi.add %t, %b
  epi.return %y
}

// -----

// A value that depends on memory alone is in no kernel, and old notes are replaced.
// CHECK-LABEL: @stale_notes(
// CHECK: %e = epi.exp %b : tensor<N x f32>
// CHECK: %y = epi.add %acc, %e {factors = ["m", "n"], broadcast = ["tile", "row"]}
epi.func @stale_notes(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>) {
  %acc = epi.matmul %x, %w
  %e = epi.exp %b {factors = ["m"]}
  %y = epi.add %acc, %e {broadcast = ["scalar", "scalar"]}
  epi.return %y
}
