// RUN: fgc-opt %s --pass-pipeline 'builtin.module( cse )' | filecheck %s

// CHECK-LABEL: @merged
// CHECK:      %a = epi.mul %x, %0
// CHECK-NEXT: %c = epi.exp %a
// CHECK-NEXT: epi.return %c, %c
epi.func @merged(%x: tensor<N x f32>) {
  %a = epi.mul %x, 2.0
  %b = epi.mul %x, 2.0
  %c = epi.exp %a
  %d = epi.exp %b
  epi.return %c, %d
}

// CHECK-LABEL: @distinct
// CHECK: epi.return %0, %1, %2, %exact, %quick
epi.func @distinct(%x: tensor<N x f32>) {
  %exact = epi.gelu %x
  %quick = epi.gelu %x {approximate = "tanh"}
  epi.return 0.0, -0.0, 0, %exact, %quick
}

// Ops merge within a kernel, but not with those outside it.
// CHECK-LABEL: @kernels
// CHECK-NEXT: %outside = epi.matmul
// CHECK-NEXT: epi.kernel
// CHECK-NEXT:   %acc = epi.matmul
// CHECK-NEXT:   %a = epi.exp %acc
// CHECK-NEXT:   %y = epi.add %a, %a
epi.func @kernels(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %outside = epi.matmul %x, %w
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    %a = epi.exp %acc
    %b = epi.exp %acc
    %y = epi.add %a, %b
    epi.yield %y {indices = [#fgc.index<m, n>]}
  }
  epi.return %out, %outside
}

// A kernel yields each partial result once.
// CHECK-LABEL: @partials
// CHECK: epi.yield %p, %q
epi.func @partials(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %first, %second = epi.kernel @k() attributes {partials = {P0 = ["n", N]}} {
    %acc = epi.matmul %x, %w
    %p = epi.partial_reduce %acc {kind = "sum", group = [1, N], index = #fgc.index<m, n>, shares = P0, share_axis = 1}
    %q = epi.partial_reduce %acc {kind = "sum", group = [1, N], index = #fgc.index<m, n>, shares = P0, share_axis = 1}
    epi.yield %p, %q
  }
  %y = epi.combine %second {kind = "sum", group_size = N, share_axis = 1} : tensor<M x 1 x f32>
  epi.return %y
}
