// RUN: fgc-opt %s --split-input-file --verify-diagnostics

epi.func @f(%s: f32) {
  // expected-error @below {{epi.broadcast needs a tensor result type}}
  %y = epi.broadcast %s
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>, %b: tensor<N x f32>) {
  // expected-error @below {{cannot repeat tensor<N x f32> to tensor<N x M x f32>}}
  %y = epi.broadcast %b : tensor<N x M x f32>
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{cannot repeat tensor<M x N x f32> to tensor<N x f32>}}
  %y = epi.broadcast %r : tensor<N x f32>
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>, %b: tensor<N x f32>) {
  // expected-error @below {{cannot repeat tensor<N x f32> to tensor<M x N x f32> by #fgc.index<d0>}}
  %y = epi.broadcast %b {index = #fgc.index<d0>} : tensor<M x N x f32>
  epi.return %y
}

// -----

epi.func @f(%sq: tensor<M x M x f32>) {
  // expected-error @below {{by #fgc.index<d0, d0>}}
  %y = epi.broadcast %sq {index = #fgc.index<d0, d0>} : tensor<M x M x f32>
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>, %b: tensor<N x f32>) {
  // expected-error @below {{'d2' is not a factor over d0, d1}}
  %y = epi.broadcast %b {index = #fgc.index<d2>} : tensor<M x N x f32>
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>, %b: tensor<N x f32>) {
  // expected-error @below {{each axis in the index of epi.broadcast is one of d0, d1, ..., or ()}}
  %y = epi.broadcast %b {index = #fgc.index<d1 mod 2>} : tensor<M x N x f32>
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>, %b: tensor<N x f32>) {
  // expected-error @below {{the kind of this broadcast is "row", not "column"}}
  %y = epi.broadcast %b {kind = "column"} : tensor<M x N x f32>
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>, %b: tensor<N x f32>) {
  // expected-error @below {{epi.broadcast gives tensor<M x N x f32>, but tensor<M x N x bf16> is written}}
  %y = epi.broadcast %b : tensor<M x N x bf16>
  epi.return %y
}
