// RUN: fgc-opt %s --split-input-file -p 'convert-epi-to-tile,select-schedule{tile_m=128, tile_n=192, pingpong=true},place-reductions' | filecheck %s

// A thread holds two adjacent columns.
// CHECK-LABEL: @pairs(
// CHECK: tile.reduce {{.*}} level = "thread"
epi.func @pairs(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/2 x 2 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// Four lanes span a tile's columns.
// CHECK-LABEL: @along_n(
// CHECK: tile.reduce {{.*}} level = "warp"
epi.func @along_n(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/96 x 96 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// Groups of 12 start in the middle of the 8 columns that four lanes span.
// CHECK-LABEL: @twelve_columns(
// CHECK: tile.reduce {{.*}} level = "block"
epi.func @twelve_columns(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/12 x 12 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// A warp holds 16 rows.
// CHECK-LABEL: @sixteen_rows(
// CHECK: tile.reduce {{.*}} level = "warp"
epi.func @sixteen_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/16 x 16 x N x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @thirty_two_rows(
// CHECK: tile.reduce {{.*}} level = "block"
epi.func @thirty_two_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/32 x 32 x N x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @blocks(
// CHECK: tile.reduce {{.*}} level = "block"
epi.func @blocks(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/64 x 64 x N/64 x 64 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1, 3]}
  epi.return %r
}

// -----

// A row of 1024 takes six tiles of 192, and a cluster has 2, 4 or 8 CTAs.
// CHECK-LABEL: @bounded_rows(
// CHECK: cluster_n = 8
// CHECK: tile.reduce {{.*}} level = "cluster"
epi.func @bounded_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 1024}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

// CHECK-LABEL: @columns(
// CHECK: tile.reduce {{.*}} level = "grid"
// CHECK: tile.rows
// CHECK: tile.reduce {{.*}} level = "block"
epi.func @columns(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [0]}
  epi.return %r
}

// -----

// In a row kernel, a thread takes four elements at a time.
// CHECK-LABEL: @short_rows(
// CHECK: tile.reduce {{.*}} level = "thread"
epi.func @short_rows(%x: tensor<M x 4 x f32>) {
  %r = epi.reduce %x {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// A short row goes to some lanes of one warp.
// CHECK-LABEL: @middling_rows(
// CHECK: tile.reduce {{.*}} level = "warp"
epi.func @middling_rows(%x: tensor<M x 256 x f32>) {
  %r = epi.reduce %x {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// A row of unknown length may be shared among CTAs.
// CHECK-LABEL: @long_rows(
// CHECK: tile.reduce {{.*}} level = "grid"
epi.func @long_rows(%x: tensor<M x N x f32>) {
  %r = epi.reduce %x {kind = "sum", axes = [1]}
  epi.return %r
}
