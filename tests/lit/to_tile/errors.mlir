// Kernels that are written by hand, and that verify, but that no point of a kernel can compute.
// RUN: fgc-opt %s --split-input-file --verify-diagnostics -p convert-epi-to-tile

epi.func @f(%x: tensor<N x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    // expected-error @below {{this kernel uses epi.matmul at #fgc.index<n, m>, but each point holds it at #fgc.index<m, n>}}
    %acc = epi.matmul %x, %w
    %y = epi.transpose %acc
    epi.yield %y {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %v: tensor<K x N x f16>) {
  %out = epi.kernel @k() {
    %h = epi.cast %x {to = f16}
    // expected-error @below {{epi.matmul reads this operand from memory; compute it outside the kernel}}
    %y = epi.matmul %h, %v
    epi.yield %y {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %r: tensor<M x N x f32>) {
  // expected-error @below {{nothing that this kernel yields uses its matmul}}
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    epi.yield %r {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    %g = epi.reshape %acc : tensor<M x N/64 x 64 x f32>
    // expected-error @below {{are not runs of adjacent rows and columns of one batch}}
    %y = epi.local_reduce %g {kind = "sum", group = [1, N/64, 1], index = #fgc.index<m, n floordiv 64, n mod 64>}
    %z = epi.add %g, %y
    epi.yield %z {indices = [#fgc.index<m, n floordiv 64, n mod 64>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %experts: tensor<G x K x N x bf16>, %ends: tensor<G x i32>) attributes {exact = [M/32]} {
  %out = epi.kernel @k() {
    %acc = epi.grouped_matmul %x, %experts, %ends
    // expected-error @below {{this epi.local_reduce reduces rows, and a grouped GEMM's tiles begin at any row}}
    %y = epi.local_reduce %acc {kind = "sum", group = [32, 1], index = #fgc.index<m, n>}
    epi.yield %y {indices = [#fgc.index<m floordiv 32, (), n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() attributes {rows = 1} {
    // expected-error @below {{a row kernel has one result of epi.reduce for each of its rows, and no more}}
    %y = epi.reduce %x {kind = "sum", axes = [1]}
    epi.yield %y {indices = [#fgc.index<free mod M, ()>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() attributes {partials = {P0 = ["m", M]}} {
    %acc = epi.matmul %x, %w
    // expected-error @below {{the kernel's 'partials' needs a size for ["n", N]}}
    %p = epi.partial_reduce %acc {kind = "sum", group = [1, N], index = #fgc.index<m, n>, shares = P0, share_axis = 1}
    epi.yield %p
  }
  %y = epi.combine %out {kind = "sum", group_size = N, share_axis = 1} : tensor<M x 1 x f32>
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() attributes {partials = {P0 = ["n", N]}} {
    %acc = epi.matmul %x, %w
    // expected-error @below {{each group has P0 shares here, not 4}}
    %p = epi.partial_reduce %acc {kind = "sum", group = [1, N], index = #fgc.index<m, n>, shares = 4, share_axis = 1}
    epi.yield %p
  }
  %y = epi.combine %out {kind = "sum", group_size = N, share_axis = 1} : tensor<M x 1 x f32>
  epi.return %y
}
