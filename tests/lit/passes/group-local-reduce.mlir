// RUN: fgc-opt %s --split-input-file -p 'group-local-reduce' | filecheck %s
// RUN: fgc-opt %s --split-input-file -p 'group-local-reduce{row_reduce=split}' | filecheck %s --check-prefix SPLIT

// CHECK-LABEL: @along_n(
// CHECK: group = {m = 1, n = 24, partial = false}
epi.func @along_n(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/24 x 24 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @along_m(
// CHECK: group = {m = 32, n = 1, partial = false}
epi.func @along_m(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/32 x 32 x N x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @blocks(
// CHECK: group = {m = 128, n = 128, partial = false}
epi.func @blocks(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/128 x 128 x N/128 x 128 x f32>
  %r = epi.reduce %g {kind = "max", axes = [1, 3]}
  epi.return %r
}

// -----

// CHECK-LABEL: @wider_than_a_tile(
// CHECK: group = {m = 1, n = 512, partial = true}
epi.func @wider_than_a_tile(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/512 x 512 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @columns(
// CHECK: group = {m = M, n = 1, partial = true}
epi.func @columns(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [0]}
  epi.return %r
}

// -----

// CHECK-LABEL: @everything(
// CHECK: group = {m = M, n = N, partial = true}
epi.func @everything(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [0, 1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @unbounded_rows(
// CHECK: group = {m = 1, n = N, partial = true}
epi.func @unbounded_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

// A cluster holds a row that feeds back, unless the option says otherwise.
// CHECK-LABEL: @bounded_rows(
// CHECK: group = {m = 1, n = N, partial = false}
// SPLIT-LABEL: @bounded_rows(
// SPLIT-SAME: row_reduce = "split"
// SPLIT: group = {m = 1, n = N, partial = true}
epi.func @bounded_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 2048}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

// CHECK-LABEL: @bound_too_high(
// CHECK: group = {m = 1, n = N, partial = true}
epi.func @bound_too_high(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 2049}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

// A row that is only stored gets no cluster.
// CHECK-LABEL: @only_stored(
// CHECK: group = {m = 1, n = N, partial = true}
epi.func @only_stored(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 2048}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @within_one_tile(
// CHECK: group = {m = 1, n = N, partial = false}
epi.func @within_one_tile(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 256}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// Columns 64 apart are no run of neighbours, so they make no group.
// CHECK-LABEL: @across_heads(
// CHECK: epi.reduce %g {kind = "sum", axes = [1]}
epi.func @across_heads(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/64 x 64 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1]}
  epi.return %r
}
