// Whatever the cost model prefers, the tile must hold the program's groups.
// RUN: fgc-opt %s --split-input-file -p 'convert-epi-to-tile,select-schedule' | filecheck %s

// CHECK-LABEL: @groups_of_96(
// CHECK: tile_n = {{(96|192),}}
epi.func @groups_of_96(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/96 x 96 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @rows_of_96(
// CHECK: tile_m = 192,
epi.func @rows_of_96(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/96 x 96 x N x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @two_parts_of_128(
// CHECK: tile_n = 256,
epi.func @two_parts_of_128(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %p, %q = epi.split %acc {axis = 1}
  %h = epi.mul %p, %q
  %g = epi.reshape %h : tensor<M x N/256 x 128 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @widest_row(
// CHECK: tile_n = 256, {{.*}} cluster_m = 1, cluster_n = 8,
epi.func @widest_row(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 2048}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}
