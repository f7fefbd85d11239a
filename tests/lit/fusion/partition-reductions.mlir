// A group stays whole if a tile or a cluster holds it. Otherwise it becomes partial results and a combine.
// RUN: fgc-opt %s --split-input-file -p group-local-reduce,partition-kernels | filecheck %s
// RUN: fgc-opt %s --split-input-file -p 'group-local-reduce{row_reduce=split},partition-kernels' | filecheck %s --check-prefix SPLIT

// CHECK-LABEL: @along_n(
// CHECK:     epi.local_reduce %acc {{.*}} group = [1, 24], index = #fgc.index<m, n>}
// CHECK-NOT: epi.kernel
// CHECK:     epi.return
epi.func @along_n(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/24 x 24 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @along_m(
// CHECK:     epi.local_reduce %acc {{.*}} group = [32, 1], index = #fgc.index<m, n>}
// CHECK-NOT: epi.kernel
// CHECK:     epi.return
epi.func @along_m(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/32 x 32 x N x f32>
  %r = epi.reduce %g {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @blocks(
// CHECK:     epi.local_reduce %acc {{.*}} group = [128, 128], index = #fgc.index<m, n>}
// CHECK-NOT: epi.kernel
// CHECK:     epi.return
epi.func @blocks(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/128 x 128 x N/128 x 128 x f32>
  %r = epi.reduce %g {kind = "max", axes = [1, 3]}
  epi.return %r
}

// -----

// CHECK-LABEL: @wider_than_a_tile(
// CHECK: epi.partial_reduce %acc {{.*}} group = [1, 512], index = #fgc.index<m, n>, shares = P0, share_axis = 1}
// CHECK: epi.kernel @kernel1() {{.*}}: a reduction of 512 columns needs tile_n = 512; the limit is 256, so each tile writes a partial result"
// CHECK: epi.combine
epi.func @wider_than_a_tile(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/512 x 512 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @columns(
// CHECK: epi.partial_reduce %acc {{.*}} group = [M, 1], index = #fgc.index<m, n>, shares = P0, share_axis = 0}
// CHECK: epi.kernel @kernel1() {{.*}}: a reduction of M rows has no literal size or bound; the limit is 256 rows, so each tile writes a partial result"
// CHECK: epi.combine
epi.func @columns(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [0]}
  epi.return %r
}

// -----

// CHECK-LABEL: @everything(
// CHECK: epi.partial_reduce %acc {{.*}} group = [M, N], index = #fgc.index<m, n>, shares = P0*P1, share_axis = 1}
// CHECK: epi.kernel @kernel1() {{.*}}: a reduction of M x N elements has no literal size or bound; the limit is 256 rows and 256 columns, so each tile writes a partial result"
// CHECK: epi.combine
epi.func @everything(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [0, 1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @unbounded_rows(
// CHECK: epi.partial_reduce %acc {{.*}} group = [1, N], index = #fgc.index<m, n>, shares = P0, share_axis = 1}
// CHECK: epi.kernel @kernel1() {{.*}}: a reduction of N columns has no literal size or bound; the limit is 2048 columns, so each tile writes a partial result"
// CHECK: epi.combine
epi.func @unbounded_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

// A cluster holds a row that feeds back, unless the option says otherwise.
// CHECK-LABEL: @bounded_rows(
// CHECK:     epi.local_reduce %acc {{.*}} group = [1, N], index = #fgc.index<m, n>}
// CHECK-NOT: epi.kernel
// CHECK:     epi.return
// SPLIT-LABEL: @bounded_rows(
// SPLIT-SAME: row_reduce = "split"
// SPLIT:      epi.partial_reduce %acc {kind = "max", group = [1, N]
// SPLIT:      it feeds a whole row back under row_reduce = \"split\"
epi.func @bounded_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 2048}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

// CHECK-LABEL: @bound_too_high(
// CHECK: epi.partial_reduce %acc {{.*}} group = [1, N], index = #fgc.index<m, n>, shares = P0, share_axis = 1}
// CHECK: epi.kernel @kernel1() {{.*}}: a reduction of N columns needs tile_n = 272 in each of 8 CTAs; the limit is 256, so each tile writes a partial result"
// CHECK: epi.combine
epi.func @bound_too_high(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 2049}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

// A row that is only stored gets no cluster.
// CHECK-LABEL: @only_stored(
// CHECK: epi.partial_reduce %acc {{.*}} group = [1, N], index = #fgc.index<m, n>, shares = P0, share_axis = 1}
// CHECK: epi.kernel @kernel1() {{.*}}: a reduction of N columns needs tile_n = 2048; the limit is 256, so each tile writes a partial result"
// CHECK: epi.combine
epi.func @only_stored(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 2048}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// CHECK-LABEL: @within_one_tile(
// CHECK:     epi.local_reduce %acc {{.*}} group = [1, N], index = #fgc.index<m, n>}
// CHECK-NOT: epi.kernel
// CHECK:     epi.return
epi.func @within_one_tile(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 256}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// A share of an argmax is a value and its position.
// CHECK-LABEL: @positions(
// CHECK: %[[VALUES:.*]], %[[PLACES:.*]] = epi.kernel @kernel0() attributes {partials = {P0 = ["n", N]}}
// CHECK: epi.partial_reduce %acc {kind = "argmax", {{.*}} : tensor<M x P0 x f32>, tensor<M x P0 x i32>
// CHECK: epi.combine %[[VALUES]], %[[PLACES]] {kind = "argmax", group_size = N, share_axis = 1} : tensor<M x 1 x i64>
epi.func @positions(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "argmax", axes = [1]}
  epi.return %r
}

// -----

// Each batch adds shares.
// CHECK-LABEL: @across_batches(
// CHECK: epi.partial_reduce %acc {kind = "sum", group = [B, M, 1], index = #fgc.index<b, m, n>, shares = B*P0, share_axis = 0}
// CHECK: it reduces across batches, and a tile lies in one
epi.func @across_batches(%x: tensor<B x M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [0, 1]}
  epi.return %r
}
