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
