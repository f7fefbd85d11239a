// RUN: fgc-opt %s --split-input-file --verify-diagnostics -p 'analyze-broadcast'
// RUN: fgc-opt %s --split-input-file --verify-diagnostics -p 'convert-epi-to-tile'

epi.func @f(%x: tensor<M x K x f8E4M3FN>, %w: tensor<K x N x f8E4M3FN>) {
  // expected-error @below {{a matmul of f8E4M3FN is not supported on the GPU; use bf16, f16 or tf32}}
  %y = epi.matmul %x, %w
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x i8>, %w: tensor<K x N x i8>) {
  // expected-error @below {{a matmul of i8 is not supported on the GPU}}
  %y = epi.matmul %x, %w
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x 128 x f8E4M3FN>, %w: tensor<128 x N x f8E4M3FN>, %sx: tensor<M x 1 x f32>, %sw: tensor<1 x N x f32>) {
  // expected-error @below {{epi.scaled_matmul is not supported by the GPU backends; it runs in the interpreter}}
  %y = epi.scaled_matmul %x, %w, %sx, %sw {block_a = [1, 128], block_b = [128, 1]}
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<G x K x N x bf16>, %ends: tensor<G x i32>) {
  // expected-error @below {{epi.grouped_matmul is not supported by the GPU backends; it runs in the interpreter}}
  %y = epi.grouped_matmul %x, %w, %ends
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x f32>, %ends: tensor<G x i32>) {
  // expected-error @below {{epi.group_index is not supported by the GPU backends; it runs in the interpreter}}
  %y = epi.group_index %ends : tensor<M x i32>
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {row_reduce = "cluster"} {
  %acc = epi.matmul %x, %w
  // expected-error @below {{row_reduce = "cluster" needs rows that the program bounds by 2048 or less}}
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}
