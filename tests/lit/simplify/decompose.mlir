// RUN: fgc-opt %s --pass-pipeline decompose | filecheck %s

// CHECK-LABEL: @relu_and_clamp
// CHECK:      %0 = epi.constant {value = 0} : i32
// CHECK-NEXT: %r = epi.max %x, %0 : tensor<N x i32>
// CHECK-NEXT: %1 = epi.max %r, %low
// CHECK-NEXT: %c = epi.min %1, %high : tensor<N x f32>
epi.func @relu_and_clamp(%x: tensor<N x i8>, %low: f32, %high: f32) {
  %r = epi.relu %x
  %c = epi.clamp %r, %low, %high
  epi.return %c
}

// CHECK-LABEL: @silu
// CHECK-NEXT: %0 = epi.sigmoid %x
// CHECK-NEXT: %y = epi.mul %x, %0
// CHECK-NEXT: epi.softplus %y
epi.func @silu(%x: tensor<N x bf16>) {
  %y = epi.silu %x
  %z = epi.softplus %y
  epi.return %z
}

// Each GELU keeps its own form.
// CHECK-LABEL: @gelu
// CHECK:      %[[STEP:.*]] = epi.sigmoid
// CHECK-NEXT: %y = epi.mul %x, %[[STEP]]
// CHECK-NOT:  epi.sigmoid
// CHECK:      epi.erfc
epi.func @gelu(%x: tensor<N x f32>) {
  %y = epi.gelu %x {approximate = "tanh"}
  %z = epi.gelu %y
  epi.return %z
}
