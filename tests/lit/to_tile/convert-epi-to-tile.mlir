// RUN: fgc-opt %s --split-input-file -p 'convert-epi-to-tile' | filecheck %s

// A transpose of an operand becomes its index, and a broadcast becomes a shorter index.
// CHECK-LABEL: tile.func @linear(
// CHECK-NEXT: %out = tile.buffer : tensor<M x N x bf16>
// CHECK-NEXT: tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}}
// CHECK-NEXT: %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>} : f32
// CHECK-NEXT: %[[BIAS:.*]] = tile.load %b {index = #fgc.index<n>} : bf16
// CHECK-NEXT: %z = epi.add %acc, %[[BIAS]] : f32
// CHECK: epi.max %z
// CHECK: tile.store %out, %y {index = #fgc.index<m, n>}
// CHECK: tile.return %out
epi.func @linear(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %b: tensor<N x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %z = epi.add %acc, %b
  %act = epi.relu %z
  %y = epi.cast %act {to = bf16}
  epi.return %y
}

// -----

// Where all batches share B, they are more rows.
// CHECK-LABEL: @folded_batch(
// CHECK: domain = {m = B*M, n = N, k = K}
// CHECK: tile.store %out, %acc {index = #fgc.index<m floordiv M, m mod M, n>}
epi.func @folded_batch(%x: tensor<B x M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  epi.return %acc
}

// -----

// An input may still depend on the batch.
// CHECK-LABEL: @gated_batch(
// CHECK: domain = {m = B*M, n = N, k = K}
// CHECK: tile.load %b {index = #fgc.index<m floordiv M, (), n>}
epi.func @gated_batch(%x: tensor<B x M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<B x 1 x N x f32>) {
  %acc = epi.matmul %x, %w
  %y = epi.add %acc, %b
  epi.return %y
}

// -----

// Batches that fill their tiles gain nothing by it.
// CHECK-LABEL: @kept_batch(
// CHECK: domain = {b = B, m = 512, n = N, k = K}
// CHECK: tile.load %b {index = #fgc.index<b, (), n>}
epi.func @kept_batch(%x: tensor<B x 512 x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<B x 1 x N x f32>) {
  %acc = epi.matmul %x, %w
  %y = epi.add %acc, %b
  epi.return %y
}

// -----

// CHECK-LABEL: @interleaved(
// CHECK: domain = {m = M, n = N/2, k = K}
// CHECK: %[[P:.*]], %[[Q:.*]] = tile.matmul {{.*}} columns = #fgc.index<(n, part mod 2)>} : f32, f32
// CHECK: epi.mul %[[P]], %[[Q]]
epi.func @interleaved(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/2 x 2 x f32>
  %p, %q = epi.split %g {axis = 2}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// CHECK-LABEL: @joined(
// CHECK: tile.store %out, %acc {index = #fgc.index<m, (0 mod 2, n)>}
// CHECK: tile.store %out, %e {index = #fgc.index<m, (1 mod 2, n)>}
epi.func @joined(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %e = epi.exp %acc
  %y = epi.concat %acc, %e {axis = 1}
  epi.return %y
}

// -----

// CHECK-LABEL: @mean(
// CHECK: %[[SUM:.*]] = tile.reduce %acc {kind = "sum", group = [1, 32]}
// CHECK: %[[MEAN:.*]] = epi.div %[[SUM]]
// CHECK: tile.store %out, %[[MEAN]] {index = #fgc.index<m, n floordiv 32, ()>}
epi.func @mean(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/32 x 32 x f32>
  %r = epi.reduce %g {kind = "mean", axes = [2]}
  epi.return %r
}

// -----

// CHECK-LABEL: @column_sums(
// CHECK: %partials = tile.buffer : tensor<P0 x N x f32>
// CHECK: tile.gemm {{.*}} partials = {P0 = ["m", M]}
// CHECK: tile.reduce %acc {kind = "sum", group = [M, 1], partial = true}
// CHECK: tile.store %partials, {{.*}} {index = #fgc.index<tile(m) mod P0, n>}
// CHECK: tile.rows @kernel1() attributes {domain = {m = N, n = P0}, boundary = "epi.reduce on line [[# @LINE + 4]]:
// CHECK: tile.reduce {{.*}} {kind = "sum", over = "n"}
epi.func @column_sums(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [0]}
  epi.return %r
}

// -----

// CHECK-LABEL: @accumulate(
// CHECK-SAME: in_place = [[0, 2]]
epi.func @accumulate(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<M x N x f32>) {
  %acc = epi.matmul %x, %w
  %y = epi.add %acc, %b
  epi.return %y
}

// -----

// CHECK-LABEL: @reads_elsewhere(
// CHECK-NOT: in_place
// CHECK: tile.load %b {index = #fgc.index<n, m>}
epi.func @reads_elsewhere(%x: tensor<M x K x bf16>, %w: tensor<K x M x bf16>, %b: tensor<M x M x f32>) {
  %acc = epi.matmul %x, %w
  %t = epi.transpose %b
  %y = epi.add %acc, %t
  epi.return %y
}

// -----

// Notes on the ops are not read.
// CHECK-LABEL: @stale_notes(
// CHECK: tile.load %b {index = #fgc.index<n>}
// CHECK-NOT: @kernel1
// CHECK: tile.return
epi.func @stale_notes(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>) {
  %acc = epi.matmul %x, %w
  %y = epi.add %acc, %b {broadcast = ["tile", "column"], kernel = 1, cut = "stale"}
  epi.return %y
}

// -----

// The function's row_reduce is read. The workspace's rows are padded, so that TMA can take them.
// CHECK-LABEL: @row_reduce(
// CHECK-NEXT: %temporary = tile.buffer : tensor<M x 16*ceildiv(N, 16) x f32>
// CHECK: tile.gemm
// CHECK: tile.rows
epi.func @row_reduce(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 128}, row_reduce = "split"} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

// Kernels that are written by hand are converted as they are. This one runs down the columns.
// CHECK-LABEL: @by_hand(
// CHECK:      tile.rows @kernel0() attributes {domain = {m = K, n = M}, boundary = "by hand"}
// CHECK-NEXT: tile.load %x {index = #fgc.index<n, m>}
epi.func @by_hand(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() attributes {rows = K, boundary = "by hand"} {
    %y = epi.exp %x
    epi.yield %y {indices = [#fgc.index<free mod M, m>]}
  }
  epi.return %out
}
