// RUN: fgc-opt %s --split-input-file -p group-local-reduce,contract-outputs,partition-kernels -o %t
// RUN: filecheck %s < %t

// Kernels that exist stay as they are.
// RUN: fgc-opt %t --split-input-file -p partition-kernels | diff %t -

// CHECK-LABEL: @fused(
// CHECK-NEXT: %[[Y:.*]] = epi.kernel @kernel0() {
// CHECK-NEXT:   %acc = epi.matmul %x, %w
// CHECK-NEXT:   %y = epi.add %acc, %b
// CHECK-NEXT:   epi.yield %y {indices = [#fgc.index<m, n>]}
// CHECK-NEXT: }
// CHECK-NEXT: epi.return %[[Y]]
epi.func @fused(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>) {
  %acc = epi.matmul %x, %w
  %y = epi.add %acc, %b
  epi.return %y
}

// -----

// The workspace is the first kernel's result, in the narrower type.
// CHECK-LABEL: @chained(
// CHECK-NEXT: %[[H:.*]] = epi.kernel @kernel0() {
// CHECK:        epi.yield %h {
// CHECK:      epi.kernel @kernel1() attributes {boundary = "epi.matmul on line [[# @LINE + 5]]: a matmul reads its operands from memory"}
// CHECK-NEXT:   epi.matmul %[[H]], %v
epi.func @chained(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %v: tensor<N x P x bf16>) {
  %acc = epi.matmul %x, %w
  %h = epi.cast %acc {to = bf16}
  %y = epi.matmul %h, %v
  epi.return %y
}

// -----

// CHECK-LABEL: @wide_rows(
// CHECK-NEXT: %[[ACC:.*]], %[[SHARES:.*]] = epi.kernel @kernel0() attributes {partials = {P0 = ["n", N]}} {
// CHECK-NEXT:   %acc = epi.matmul %x, %w
// CHECK-NEXT:   %partials = epi.partial_reduce %acc {{.*}} : tensor<M x P0 x f32>
// CHECK-NEXT:   epi.yield %acc, %partials {indices = [#fgc.index<m, n>]}
// CHECK:      epi.kernel @kernel1() attributes {rows = M,
// CHECK-NEXT:   %r = epi.combine %[[SHARES]] {kind = "max", group_size = N, share_axis = 1} : tensor<M x 1 x f32>
// CHECK-NEXT:   %y = epi.sub %[[ACC]], %r
// CHECK-NEXT:   epi.yield %y {indices = [#fgc.index<m, free mod N>]}
epi.func @wide_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

// A value that is returned anyway is written once, and read from there.
// CHECK-LABEL: @result_as_workspace(
// CHECK-NEXT: %[[ACC:.*]], %{{.*}} = epi.kernel @kernel0()
// CHECK:        epi.yield %acc, %partials {
// CHECK:        epi.sub %[[ACC]], %r
// CHECK:      epi.return %{{.*}}, %[[ACC]]
epi.func @result_as_workspace(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y, %acc
}

// -----

// CHECK-LABEL: @different_a(
// CHECK-NEXT: %[[ACC:.*]] = epi.kernel @kernel0() {
// CHECK:      epi.kernel @kernel1() attributes {boundary = "epi.add on line [[# @LINE + 6]]: its operands come from two kernels"}
// CHECK-NEXT:   %other = epi.matmul %z, %w
// CHECK-NEXT:   epi.add %[[ACC]], %other
epi.func @different_a(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %z: tensor<M x K x bf16>) {
  %acc = epi.matmul %x, %w
  %other = epi.matmul %z, %w
  %y = epi.add %acc, %other
  epi.return %y
}

// -----

// The kernel that is written by hand stays, and the op after it gets its own.
// CHECK-LABEL: @partly_by_hand(
// CHECK-NEXT: %[[ACC:.*]] = epi.kernel @kernel0() {
// CHECK-NEXT:   epi.matmul
// CHECK-NEXT:   epi.yield
// CHECK:      epi.kernel @kernel1() attributes {rows = M} {
// CHECK-NEXT:   epi.exp %[[ACC]]
epi.func @partly_by_hand(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %whole = epi.kernel @mine() {
    %acc = epi.matmul %x, %w
    epi.yield %acc {indices = [#fgc.index<m, n>]}
  }
  %y = epi.exp %whole
  epi.return %y
}

// -----

// A GEMM whose accumulators the target cannot hold is unfolded, and its split moves to a row kernel.
// CHECK-LABEL: @unfolded(
// CHECK-NEXT: epi.kernel @kernel0() {
// CHECK-NEXT:   epi.matmul %x, %w : tensor<M x N x f32>
// CHECK:      epi.kernel @kernel1() attributes {rows = M,
// CHECK-NEXT:   epi.split
epi.func @unfolded(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {exact = [N/2], target = "sm_100a", backend = "evt"} {
  %p, %q = epi.gemm %x, %w {columns = #fgc.index<(part mod 2, n)>}
  %y = epi.mul %p, %q
  epi.return %y
}
