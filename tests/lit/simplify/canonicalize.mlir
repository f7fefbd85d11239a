// RUN: fgc-opt %s --pass-pipeline canonicalize | filecheck %s

// A dead op goes, and the quotient that it needed stays.
// CHECK-LABEL: @dead(%x: tensor<N x f32>) attributes {exact = [N/2]}
// CHECK-NEXT: epi.return %x
epi.func @dead(%x: tensor<N x f32>) {
  %a, %b = epi.split %x {axis = 0}
  %c = epi.add %a, %b
  epi.return %x
}

// CHECK-LABEL: @constants
// CHECK-NEXT: %third = epi.constant {value = 0.3333333432674408} : f32
// CHECK-NEXT: %wrapped = epi.constant {value = -2147483648} : i32
// CHECK:      %pole = epi.div
epi.func @constants() {
  %three = epi.add 1, 2
  %third = epi.div 1.0, %three
  %wrapped = epi.add 2147483647, 1
  %pole = epi.div 1.0, 0.0
  epi.return %third, %wrapped, %pole
}

// CHECK-LABEL: @views
// CHECK-NEXT: %flat = epi.reshape %x : tensor<M*N x f32>
// CHECK-NEXT: %a, %b = epi.split %x {axis = 1}
// CHECK-NEXT: %swapped = epi.concat %b, %a {axis = 1}
// CHECK-NEXT: epi.return %x, %flat, %swapped, %b
epi.func @views(%x: tensor<M x N x f32>) {
  %t = epi.transpose %x
  %tt = epi.transpose %t
  %pairs = epi.reshape %tt : tensor<M x N/2 x 2 x f32>
  %back = epi.reshape %pairs : tensor<M x N x f32>
  %flat = epi.reshape %pairs : tensor<M*N x f32>
  %a, %b = epi.split %back {axis = -1}
  %whole = epi.concat %a, %b {axis = 1}
  %swapped = epi.concat %b, %a {axis = -1}
  %c, %d = epi.split %swapped {axis = 1}
  epi.return %whole, %flat, %swapped, %c
}

// CHECK-LABEL: @identities
// CHECK-NEXT: %e = epi.abs %x
// CHECK-NEXT: epi.return %e
epi.func @identities(%x: tensor<N x f32>) {
  %a = epi.mul 1, %x
  %b = epi.add %a, -0.0
  %n = epi.neg %b
  %c = epi.neg %n
  %d = epi.cast %c {to = f32}
  %e = epi.abs %d
  %f = epi.abs %e
  %g = epi.max %f, %f
  epi.return %g
}

// Each of these changes a value or a type.
// CHECK-LABEL: @kept
// CHECK: %positive_zero = epi.add %x
// CHECK: %keeps_nan = epi.mul %x
// CHECK: %widened = epi.mul %h
// CHECK: %rounded = epi.cast %x
// CHECK: %again = epi.cast %rounded
// CHECK: %saturated = epi.cast %q
epi.func @kept(%x: tensor<N x f32>, %h: tensor<N x bf16>, %q: tensor<N x f8E5M2>) {
  %positive_zero = epi.add %x, 0.0
  %keeps_nan = epi.mul %x, 0.0
  %widened = epi.mul %h, 1.0
  %rounded = epi.cast %x {to = bf16}
  %again = epi.cast %rounded {to = f32}
  %saturated = epi.cast %q {to = f8E5M2}
  epi.return %positive_zero, %keeps_nan, %widened, %again, %saturated
}

// Ops fold inside a kernel too. Its matmul stays even when nothing uses it, since it gives the domain.
// CHECK-LABEL: @kernel
// CHECK-NEXT: epi.kernel
// CHECK-NEXT:   %acc = epi.matmul
// CHECK-NEXT:   epi.yield %r {
epi.func @kernel(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %r: tensor<M x N x f32>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    %c = epi.cmp %acc, 0.0 {pred = "lt"}
    %y = epi.select %c, %r, %r
    epi.yield %y {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}
