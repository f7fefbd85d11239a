// RUN: fgc-opt %s --split-input-file -p convert-epi-to-tile,assign-sweeps | filecheck %s

// CHECK-LABEL: @pointwise(
// CHECK: tile.store {{.*}} sweep = 0}
epi.func @pointwise(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %y = epi.exp %acc
  epi.return %y
}

// -----

// Each reduction of a softmax needs the one before. Other ops state no sweep.
// CHECK-LABEL: @softmax(
// CHECK:      tile.reduce %acc {kind = "max", group = [1, N], sweep = 0}
// CHECK-NEXT: epi.sub %acc, %top : f32
// CHECK:      tile.reduce %e {kind = "sum", group = [1, N], sweep = 1}
// CHECK:      tile.store {{.*}} sweep = 2}
epi.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 256}} {
  %acc = epi.matmul %x, %w
  %top = epi.reduce %acc {kind = "max", axes = [1]}
  %less = epi.sub %acc, %top
  %e = epi.exp %less
  %total = epi.reduce %e {kind = "sum", axes = [1]}
  %y = epi.div %e, %total
  epi.return %y
}

// -----

// Independent reductions share a sweep, and a store that needs neither runs in it too.
// CHECK-LABEL: @independent(
// CHECK: tile.reduce %acc {kind = "min", {{.*}} sweep = 0}
// CHECK: tile.reduce %acc {kind = "max", {{.*}} sweep = 0}
// CHECK: tile.store %out, %gap {{.*}} sweep = 1}
// CHECK: tile.store {{.*}}, %acc {{.*}} sweep = 0}
epi.func @independent(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 256}} {
  %acc = epi.matmul %x, %w
  %low = epi.reduce %acc {kind = "min", axes = [1]}
  %high = epi.reduce %acc {kind = "max", axes = [1]}
  %gap = epi.sub %low, %high
  epi.return %gap, %acc
}

// -----

// A row kernel has no accumulator to sweep.
// CHECK-LABEL: @rows(
// CHECK-NOT: sweep
// CHECK:     tile.return
epi.func @rows(%x: tensor<M x N x f32>) {
  %r = epi.reduce %x {kind = "sum", axes = [1]}
  epi.return %r
}
