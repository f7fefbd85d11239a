// ../generic-form.mlir reads back what the passes print.
// RUN: fgc-opt %s | filecheck %s

// CHECK-LABEL: tile.func @every_op(
// CHECK:      evt.gemm @plain()
// CHECK-NEXT: %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>} : f32
// CHECK-NEXT: %scale = evt.scalar %s : f32
// CHECK:      evt.output %scaled, %y {index = #fgc.index<m, n>, via = "tma"}
// CHECK:      evt.gemm @reducing()
// CHECK:      evt.next_sweep
// CHECK-NEXT: %peak = evt.reduce %again {kind = "max", group = [1, 8]} : f32
// CHECK-NEXT: evt.store %peaks, %peak {index = #fgc.index<m, n floordiv 8>}
// CHECK:      evt.rows @finish()
// CHECK-NEXT: %v = evt.load %scaled {index = #fgc.index<m, n>} : f32
// CHECK-NEXT: %sum = evt.reduce %v {kind = "sum", over = "n"} : f32
tile.func @every_op(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %scaled = tile.buffer : tensor<M x N x f32>
  %peaks = tile.buffer : tensor<M x N/8 x f32>
  %sums = tile.buffer : tensor<M x f32>
  evt.gemm @plain() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    %scale = evt.scalar %s
    %y = epi.mul %acc, %scale
    evt.output %scaled, %y {index = #fgc.index<m, n>, via = "tma"}
  }
  evt.gemm @reducing() attributes {domain = {m = M, n = N, k = K}} {
    %again = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    evt.next_sweep
    %peak = evt.reduce %again {kind = "max", group = [1, 8]}
    evt.store %peaks, %peak {index = #fgc.index<m, n floordiv 8>}
  }
  evt.rows @finish() attributes {domain = {m = M, n = N}} {
    %v = evt.load %scaled {index = #fgc.index<m, n>}
    %sum = evt.reduce %v {kind = "sum", over = "n"}
    evt.store %sums, %sum {index = #fgc.index<m>}
  }
  tile.return %peaks, %sums
}
