// RUN: fgc-opt %s | filecheck %s

// What the passes print reads back unchanged, and the later passes can start from it.
// RUN: fgc-opt %examples/cross_entropy.mlir -p convert-epi-to-tile,assign-sweeps,select-schedule,place-reductions -o %t.tile
// RUN: fgc-opt %t.tile | diff - %t.tile
// RUN: fgc-opt %t.tile -p emit-cutedsl,cse -o %t.launch
// RUN: fgc-opt %t.launch | diff - %t.launch

// CHECK-LABEL: tile.func @every_op(
// CHECK-SAME: derived = {P = ceildiv(N, 128)}
// CHECK: %sums = tile.buffer : tensor<M x P x f32>
// CHECK: tile.gemm @gated() attributes {domain = {m = M, n = N/2, k = K}, partials = {P = ["n", N/2]}}
// CHECK-NEXT: %p, %q = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>, columns = #fgc.index<(n, part mod 2)>} : f32, f32
// CHECK-NEXT: %low, %high = tile.load %b {index = #fgc.index<(n, 0 mod 2)>} : f32, f32
// CHECK: %total = tile.reduce %y {kind = "sum", group = [1, N/2], partial = true} : f32
// CHECK-NEXT: tile.store %sums, %total {index = #fgc.index<m, tile(n) mod P>}
// CHECK: tile.rows @finish() attributes {domain = {m = M, n = P}, boundary = "by hand"}
// CHECK-NEXT: %row = tile.index {index = #fgc.index<m>} : i64
// CHECK-NEXT: %rows = tile.size {value = M} : i64
// CHECK: %part = tile.load %sums, %row {index = #fgc.index<operand(0) mod M, n>} : f32
// CHECK-NEXT: %kept = tile.pick %inside, %part : f32
// CHECK-NEXT: %sum = tile.reduce %kept {kind = "sum", over = "n"} : f32
// CHECK-NEXT: tile.store %out, %sum, %row {index = #fgc.index<operand(0) mod M>, computed = 1, per = #fgc.index<m>}
// CHECK: tile.return %out
tile.func @every_op(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %b: tensor<N x f32>) attributes {derived = {P = ceildiv(N, 128)}} {
  %out = tile.buffer : tensor<M x f32>
  %sums = tile.buffer : tensor<M x P x f32>
  tile.gemm @gated() attributes {domain = {m = M, n = N/2, k = K}, partials = {P = ["n", N/2]}} {
    %p, %q = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>, columns = #fgc.index<(n, part mod 2)>}
    %low, %high = tile.load %b {index = #fgc.index<(n, 0 mod 2)>}
    %gate = epi.add %p, %low
    %up = epi.add %q, %high
    %y = epi.mul %gate, %up
    %total = tile.reduce %y {kind = "sum", group = [1, N/2], partial = true}
    tile.store %sums, %total {index = #fgc.index<m, tile(n) mod P>}
  }
  tile.rows @finish() attributes {domain = {m = M, n = P}, boundary = "by hand"} {
    %row = tile.index {index = #fgc.index<m>}
    %rows = tile.size {value = M}
    %inside = epi.cmp %row, %rows {pred = "lt"}
    %part = tile.load %sums, %row {index = #fgc.index<operand(0) mod M, n>}
    %kept = tile.pick %inside, %part
    %sum = tile.reduce %kept {kind = "sum", over = "n"}
    tile.store %out, %sum, %row {index = #fgc.index<operand(0) mod M>, computed = 1, per = #fgc.index<m>}
  }
  tile.return %out
}
