// Earlier releases printed notes on the ops in place of rewrites. They still parse, and stand for those rewrites.
// RUN: fgc-opt %s --split-input-file -p partition-kernels | filecheck %s

// CHECK-LABEL: @noted(
// CHECK-SAME: attributes {exact = [N/64]} {
// CHECK-NEXT: epi.kernel @kernel0() {
// CHECK-NEXT:   %p, %q = epi.gemm %x, %w {columns = #fgc.index<(part mod 2, n)>} :
// CHECK-NEXT:   %h = epi.mul %p, %q :
// CHECK-NEXT:   %r = epi.local_reduce %h {kind = "sum", group = [1, 32], index = #fgc.index<m, n>} :
// CHECK-NEXT:   epi.yield %r
epi.func @noted(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {exact = [N/64], kernels = ["gemm"]} {
  %acc = epi.matmul %x, %w {factors = ["m", [["part", 2], "n"]], parts = {matmuls = 1, splits = [{count = 2, run = N/2}]}, kernel = 0} : tensor<M x N x f32>
  %p, %q = epi.split %acc {axis = 1, factors = ["m", "n"], kernel = 0} : tensor<M x N/2 x f32>, tensor<M x N/2 x f32>
  %h = epi.mul %p, %q {factors = ["m", "n"], broadcast = ["tile", "tile"], kernel = 0} : tensor<M x N/2 x f32>
  %g = epi.reshape %h {factors = ["m", [["n", 32, N/64]], [["n", 1, 32]]], kernel = 0} : tensor<M x N/64 x 32 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2], factors = ["m", [["n", 32, N/64]], []], group = {m = 1, n = 32, partial = false}, kernel = 0} : tensor<M x N/64 x 1 x f32>
  epi.return %r
}

// -----

// What a note says is not read, so a stale one does no harm.
// CHECK-LABEL: @stale(
// CHECK-NEXT: epi.kernel @kernel0() {
// CHECK-NEXT:   %acc = epi.matmul %x, %w :
// CHECK-NEXT:   %y = epi.add %acc, %b :
// CHECK-NEXT:   epi.yield %y {indices = [#fgc.index<m, n>]}
epi.func @stale(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>) attributes {kernels = ["gemm", "rows"]} {
  %acc = epi.matmul %x, %w {factors = ["n", "m"], kernel = 0, spill = true}
  %y = epi.add %acc, %b {broadcast = ["tile", "column"], kernel = 1, cut = "stale"}
  epi.return %y
}
