// RUN: fgc-opt %s -o %t
// RUN: filecheck %s < %t
// RUN: fgc-opt < %t | diff %t -

// CHECK: epi.func @class(%int: tensor<M x 128 x bf16>, %w_1: tensor<128 x 2*N x bf16>, %w: f32) attributes {bounds = {M = 64}} {
epi.func @class(%int: tensor<Mx128xbf16>,
                %w_1: tensor<128 x N*2 x bf16>, %w: f32
) attributes {
  bounds = {M = 64}
} {
  // CHECK-NEXT: %acc = epi.matmul %int, %w_1 : tensor<M x 2*N x f32>
  %acc = epi.matmul %int,  // a comma carries the op on
                    %w_1
  // CHECK-NEXT: %a, %a_1 = epi.split %acc {axis = -1} : tensor<M x N x f32>, tensor<M x N x f32>
  %a_7, %a_8 = epi.split %acc {axis = -1}
  // CHECK-NEXT: %0 = epi.constant {value = -0.0} : f32
  // CHECK-NEXT: %1 = epi.constant {value = -inf} : f32
  // CHECK-NEXT: %2 = epi.constant {value = nan} : f32
  // CHECK-NEXT: %3 = epi.constant {value = -2} : i32
  // CHECK-NEXT: %4 = epi.constant {value = 2147483648} : i64
  // CHECK-NEXT: %5 = epi.constant {value = 1e-06} : f32
  epi.return %a_8, %w, -0.0, -inf, nan, -2, 2147483648, 1e-6
}

// Quotients are recorded even where they cancel, and a later one simplifies an earlier ceildiv.
// CHECK-LABEL: epi.func @quotients(
// CHECK-SAME: %s: tensor<N/256 x f32>, %t: tensor<M/3 x f32>, %u: tensor<K x f32>, %p: tensor<P x f4E2M1FN>)
// CHECK-SAME: attributes {exact = [N/256, K/4, M/3, P/2]}
epi.func @quotients(%x: tensor<M x N x f32>, %s: tensor<ceildiv(N/2, 128) x f32>,
                    %t: tensor<ceildiv(M, 3) x f32>, %u: tensor<4*(K/4) x f32>, %p: tensor<P x f4E2M1FN>) {
  %r = epi.reshape %x : tensor<M x N/256 x 256 x f32>
  %a, %b, %c = epi.split %x {axis = 0}
  // CHECK: epi.to_blocked %x : tensor<128*N*ceildiv(M, 128) x f32>
  %blocked = epi.to_blocked %x
  epi.return %r
}

// CHECK-LABEL: epi.func @widening
epi.func @widening(%h: tensor<N x f16>, %b: tensor<N x i1>, %i: tensor<M x 1 x i8>, %l: i64) {
  // CHECK-NEXT: epi.neg %h : tensor<N x f32>
  %0 = epi.neg %h
  // CHECK-NEXT: epi.add %b, %i : tensor<M x N x i32>
  %1 = epi.add %b, %i
  // CHECK-NEXT: epi.shl %i, %l : tensor<M x 1 x i64>
  %2 = epi.shl %i, %l
  // CHECK-NEXT: epi.xor %b, %b : tensor<N x i1>
  %3 = epi.xor %b, %b
  // CHECK-NEXT: epi.sqrt %l : f32
  %4 = epi.sqrt %l
  // CHECK-NEXT: epi.select %b, %h, %i : tensor<M x N x f32>
  %5 = epi.select %b, %h, %i
  // CHECK-NEXT: : tensor<1 x 1 x f32>
  %6 = epi.reduce %i {kind = "mean", axes = [0]}
  // CHECK-NEXT: : tensor<1 x i64>
  %7 = epi.reduce %h {kind = "argmin", axes = [0]}
  // CHECK-NEXT: epi.gather %h, %i : tensor<M x 1 x f16>
  %8 = epi.gather %h, %i
  epi.return %0
}

// Every kind of literal, in a note such as earlier releases wrote.
// CHECK-LABEL: epi.func @notes() attributes {kernels = ["rows"]} {
// CHECK-NEXT: {value = 1, factors = [{"a b" = [[], true, 3*M/2, 2, bf16, tensor<M x i1>], s = "\"}\n// \u00e9"}]} : i64
epi.func @notes() attributes {kernels = ["rows"]} {
  %0 = epi.constant {value = 1, factors = [{"a b" = [[], true, M*3/2, 4/2, bf16, tensor<Mxi1>], s = "\"}\n// é"}]} : i64
  epi.return %0
}

// The ops that the fusion passes write.
// CHECK-LABEL: epi.func @fusion
epi.func @fusion(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>) attributes {exact = [N/128]} {
  // CHECK-NEXT: %{{.*}}, %{{.*}}, %{{.*}} = epi.kernel @first() attributes {partials = {P = ["m", M]}} {
  %peaks, %values, %places = epi.kernel @first() attributes {partials = {P = ["m", M]}} {
    // CHECK-NEXT: epi.gemm %x, %w {columns = #fgc.index<(n, part mod 2)>} : tensor<M x N/2 x f32>, tensor<M x N/2 x f32>
    %even, %odd = epi.gemm %x, %w {columns = #fgc.index<(n, part mod 2)>}
    // CHECK-NEXT: epi.join_columns %odd, %even {columns = #fgc.index<(n, part mod 2)>} : tensor<M x N x f32>
    %swapped = epi.join_columns %odd, %even {columns = #fgc.index<(n, part mod 2)>}
    // CHECK-NEXT: epi.broadcast %b {index = #fgc.index<d1>} : tensor<M x N x f32>
    %bias = epi.broadcast %b {index = #fgc.index<d1>} : tensor<M x N x f32>
    %z = epi.add %swapped, %bias
    // CHECK: epi.local_reduce %z {{.*}} : tensor<M x N/128 x 1 x f32>
    %peak = epi.local_reduce %z {kind = "max", group = [1, 128], index = #fgc.index<m, (n, part mod 2)>}
    // CHECK-NEXT: epi.partial_reduce %even {{.*}} : tensor<P x N/2 x f32>, tensor<P x N/2 x i64>
    %best, %at = epi.partial_reduce %even {kind = "argmax", group = [M, 1], index = #fgc.index<m, n>, shares = P, share_axis = 0}
    // CHECK-NEXT: epi.yield %peak, %best, %at {indices = [#fgc.index<m, n floordiv 64, ()>]}
    epi.yield %peak, %best, %at {indices = [#fgc.index<m, n floordiv 64, ()>]}
  }
  // CHECK: epi.kernel @second() attributes {rows = N/2, boundary = "by hand"} {
  %rows = epi.kernel @second() attributes {rows = N/2, boundary = "by hand"} {
    // CHECK-NEXT: epi.combine %values, %places {kind = "argmax", group_size = M, share_axis = 0} : tensor<N/2 x i64>
    %row = epi.combine %values, %places {kind = "argmax", group_size = M, share_axis = 0} : tensor<N/2 x i64>
    epi.yield %row {indices = [#fgc.index<m>]}
  }
  epi.return %peaks, %rows
}
