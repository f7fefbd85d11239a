// RUN: fgc-opt %s --split-input-file -p group-local-reduce | filecheck %s

// CHECK-LABEL: @along_n(
// CHECK-NEXT: %acc = epi.matmul
// CHECK-NEXT: %r = epi.local_reduce %acc {kind = "sum", group = [1, 24]} : tensor<M x N/24 x 1 x f32>
epi.func @along_n(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/24 x 24 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @along_m(
// CHECK-NEXT: %acc = epi.matmul
// CHECK-NEXT: %r = epi.local_reduce %acc {kind = "sum", group = [32, 1]} : tensor<M/32 x 1 x N x f32>
epi.func @along_m(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/32 x 32 x N x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @blocks(
// CHECK-NEXT: %acc = epi.matmul
// CHECK-NEXT: %r = epi.local_reduce %acc {kind = "max", group = [128, 128]} : tensor<M/128 x 1 x N/128 x 1 x f32>
epi.func @blocks(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/128 x 128 x N/128 x 128 x f32>
  %r = epi.reduce %g {kind = "max", axes = [1, 3]}
  epi.return %r
}

// -----

// Whether a tile holds the group is for partition-kernels to say.
// CHECK-LABEL: @wider_than_a_tile(
// CHECK-NEXT: %acc = epi.matmul
// CHECK-NEXT: %r = epi.local_reduce %acc {kind = "sum", group = [1, 512]} : tensor<M x N/512 x 1 x f32>
epi.func @wider_than_a_tile(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/512 x 512 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @columns(
// CHECK-NEXT: %acc = epi.matmul
// CHECK-NEXT: %r = epi.local_reduce %acc {kind = "sum", group = [M, 1]} : tensor<1 x N x f32>
epi.func @columns(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [0]}
  epi.return %r
}

// -----

// CHECK-LABEL: @everything(
// CHECK-NEXT: %acc = epi.matmul
// CHECK-NEXT: %r = epi.local_reduce %acc {kind = "sum", group = [M, N]} : tensor<1 x 1 x f32>
epi.func @everything(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [0, 1]}
  epi.return %r
}

// -----

// The group is still found where pointwise ops follow the reshape.
// CHECK-LABEL: @absolute_maximum(
// CHECK:      %[[FLAT:.*]] = epi.reshape %a : tensor<M x N x f32>
// CHECK-NEXT: %r = epi.local_reduce %[[FLAT]] {kind = "max", group = [1, 32]}
epi.func @absolute_maximum(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/32 x 32 x f32>
  %a = epi.abs %g
  %r = epi.reduce %a {kind = "max", axes = [2]}
  epi.return %r
}

// -----

// Columns 64 apart are no block of the accumulator, so the reshape stays.
// CHECK-LABEL: @across_heads(
// CHECK: epi.local_reduce %g {kind = "sum", group = [1, N/64, 1]} : tensor<M x 1 x 64 x f32>
epi.func @across_heads(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/64 x 64 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// These stay whole, so that a tile's partial result needs no other tile's maximum.
// CHECK-LABEL: @whole_kinds(
// CHECK:      epi.local_reduce %acc {kind = "logsumexp", group = [1, N]} : tensor<M x 1 x f32>
// CHECK-NEXT: epi.local_reduce %acc {kind = "argmax", group = [1, N]} : tensor<M x 1 x i64>
epi.func @whole_kinds(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %l = epi.reduce %acc {kind = "logsumexp", axes = [1]}
  %i = epi.reduce %acc {kind = "argmax", axes = [1]}
  epi.return %l, %i
}

// -----

// A reduction of an argument follows no matmul.
// CHECK-LABEL: @of_an_argument(
// CHECK-NEXT: %r = epi.reduce %x
epi.func @of_an_argument(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %r = epi.reduce %x {kind = "sum", axes = [1]}
  %acc = epi.matmul %x, %w
  %y = epi.mul %acc, %r
  epi.return %y
}
