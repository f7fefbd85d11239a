// RUN: fgc-opt %s --split-input-file --verify-diagnostics
// epi.local_reduce, epi.partial_reduce and epi.combine. kernel-errors.mlir has what a kernel asks of them.

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{'group' needs a size for each of the operand's 2 axes}}
  %y = epi.local_reduce %r {kind = "sum", group = [32]}
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{groups of 32 are not known to divide an axis of N}}
  %y = epi.local_reduce %r {kind = "sum", group = [1, 32]}
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{groups of N/32 are not known to divide an axis of N}}
  %y = epi.local_reduce %r {kind = "sum", group = [1, N/32]}
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{groups of 0 are not known to divide an axis of N}}
  %y = epi.local_reduce %r {kind = "sum", group = [1, 0]}
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{gives tensor<M x N/32 x 1 x f32>, but tensor<M x N/32 x f32> is written}}
  %y = epi.local_reduce %r {kind = "sum", group = [1, 32]} : tensor<M x N/32 x f32>
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{epi.partial_reduce must be inside an epi.kernel}}
  %y = epi.partial_reduce %r {kind = "sum", group = [1, N], shares = 4, share_axis = 1}
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{epi.partial_reduce gives 2 results, not 1}}
  %y = epi.partial_reduce %r {kind = "argmax", group = [1, N], shares = 4, share_axis = 1}
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{attribute 'share_axis' of epi.partial_reduce must be one of 0, 1}}
  %y = epi.partial_reduce %r {kind = "sum", group = [1, N], shares = 4, share_axis = 2}
  epi.return %y
}

// -----

epi.func @f(%shares: tensor<M x P x f32>) {
  // expected-error @below {{epi.combine needs a tensor result type}}
  %y = epi.combine %shares {kind = "sum", group_size = 4, share_axis = 1}
  epi.return %y
}

// -----

epi.func @f(%shares: tensor<M x P x f32>) {
  // expected-error @below {{tensor<M x P x f32> does not hold shares for each element of tensor<M x 1 x f32>}}
  %y = epi.combine %shares {kind = "sum", group_size = 4, share_axis = 0} : tensor<M x 1 x f32>
  epi.return %y
}

// -----

epi.func @f(%shares: tensor<M x P x f32>) {
  // expected-error @below {{epi.combine takes the results of an epi.partial_reduce of kind "argmax"}}
  %y = epi.combine %shares {kind = "argmax", group_size = 4, share_axis = 1} : tensor<M x 1 x i64>
  epi.return %y
}

// -----

epi.func @f(%shares: tensor<M x P x f32>, %places: tensor<M x P x i32>) {
  // expected-error @below {{epi.combine takes the results of an epi.partial_reduce of kind "sum"}}
  %y = epi.combine %shares, %places {kind = "sum", group_size = 4, share_axis = 1} : tensor<M x 1 x f32>
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>) {
  // expected-error @below {{epi.combine takes the results of an epi.partial_reduce of kind "sum"}}
  %y = epi.combine %x {kind = "sum", group_size = 4, share_axis = 1} : tensor<M x 1 x f32>
  epi.return %y
}

// -----

epi.func @f(%shares: tensor<M x P x f32>) {
  // expected-error @below {{size Q must appear in an argument}}
  %y = epi.combine %shares {kind = "mean", group_size = Q, share_axis = 1} : tensor<M x 1 x f32>
  epi.return %y
}
