// RUN: fgc-opt %s --split-input-file --verify-diagnostics
// epi.gemm and epi.join_columns.

epi.func @f(%x: tensor<M x K x bf16>) {
  // expected-error @below {{epi.gemm takes at least 2 operands, not 1}}
  %y = epi.gemm %x
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{epi.gemm takes A, each B, the ends if it is grouped}}
  %y = epi.gemm %x, %w {grouped = true}
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{epi.gemm gives 2 results, not 1}}
  %y = epi.gemm %x, %w, %w
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %h: tensor<K x N x f16>) {
  // expected-error @below {{cannot multiply bf16 by f16}}
  %y, %z = epi.gemm %x, %w, %h
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %xt = epi.transpose %x
  // expected-error @below {{each B of epi.gemm must have the same element type, and give the same shape}}
  %y, %z = epi.gemm %x, %w, %xt
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{epi.gemm with scales needs the attribute 'block_a'}}
  %y = epi.gemm %x, %w {block_b = [128, 128]}
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{N columns are not known to divide into 2 parts}}
  %y, %z = epi.gemm %x, %w {columns = #fgc.index<(part mod 2, n)>}
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {exact = [N/2]} {
  // expected-error @below {{'columns' has one axis, with all of n in order}}
  %y, %z = epi.gemm %x, %w {columns = #fgc.index<part mod 2, n>}
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {exact = [N/4]} {
  // expected-error @below {{'columns' has one axis, with all of n in order}}
  %y, %z = epi.gemm %x, %w {columns = #fgc.index<(n mod 2, part mod 2, n floordiv 2)>}
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {exact = [N/2]} {
  // expected-error @below {{'columns' has one axis, with all of n in order}}
  %y, %z = epi.gemm %x, %w {columns = #fgc.index<(n floordiv 64, part mod 2, n mod 64)>}
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{'m' is not a factor over n, part}}
  %y = epi.gemm %x, %w {columns = #fgc.index<m>}
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{epi.join_columns needs the attribute 'columns': a #fgc.index}}
  %y = epi.join_columns %r, %r
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{epi.join_columns takes 4 tensors of one type}}
  %y = epi.join_columns %r, %r {columns = #fgc.index<(part mod 4, n)>}
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>, %b: tensor<N x f32>) {
  // expected-error @below {{epi.join_columns takes 2 tensors of one type}}
  %y = epi.join_columns %r, %b {columns = #fgc.index<(part mod 2, n)>}
  epi.return %y
}

// -----

epi.func @f(%s: f32) {
  // expected-error @below {{epi.join_columns takes 2 tensors of one type}}
  %y = epi.join_columns %s, %s {columns = #fgc.index<(part mod 2, n)>}
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{'columns' has one axis, with all of n in order}}
  %y = epi.join_columns %r, %r {columns = #fgc.index<(part mod 2, n mod 8)>}
  epi.return %y
}
