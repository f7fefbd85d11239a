// RUN: fgc-opt %s --split-input-file --verify-diagnostics -p group-local-reduce,partition-kernels
// RUN: fgc-opt %s --split-input-file --verify-diagnostics -p convert-epi-to-tile

epi.func @f(%x: tensor<M x 64 x f4E2M1FN>, %w: tensor<64 x 64 x f4E2M1FN>, %sx: tensor<M x 2 x f32>, %sw: tensor<2 x 64 x f32>) {
  // expected-error @below {{f4E2M1FN takes f8E8M0FNU for blocks of 1 x 32, or f8E4M3FN for 1 x 16}}
  %y = epi.scaled_matmul %x, %w, %sx, %sw {block_a = [1, 32], block_b = [32, 1]}
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x 64 x f4E2M1FN>) {
  %q = epi.cast %x {to = f4E2M1FN}
  // expected-error @below {{goes to memory in pairs, so its last axis must be known to be even}}
  %y = epi.matmul %q, %w
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x 32 x f8E4M3FN>, %w: tensor<32 x N x f8E4M3FN>, %sx: tensor<M x 1 x f32>, %sw: tensor<1 x N x f32>) {
  // expected-error @below {{these blocks are not supported on the GPU; along K they must be multiples of 128}}
  %y = epi.scaled_matmul %x, %w, %sx, %sw {block_a = [1, 32], block_b = [32, 1]}
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x 128 x bf16>, %w: tensor<128 x N x bf16>, %sx: tensor<M x 1 x f32>, %sw: tensor<1 x N x f32>) {
  // expected-error @below {{scales on bf16 operands are not supported on the GPU; they need fp8}}
  %y = epi.scaled_matmul %x, %w, %sx, %sw {block_a = [1, 128], block_b = [128, 1]}
  epi.return %y
}

// -----

epi.func @f(%x: tensor<128 x 128 x f8E4M3FN>, %s: tensor<512 x f32>) {
  // expected-error @below {{blocked scales are not supported on the GPU}}
  %y = epi.scaled_matmul %x, %x, %s, %s {block_a = [1, 128], block_b = [128, 1], scale_layout = "blocked"}
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {row_reduce = "cluster"} {
  %acc = epi.matmul %x, %w
  // expected-error @below {{row_reduce = "cluster" cannot be met: a reduction of N columns has no literal size or bound; the limit is 2048 columns}}
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %q = epi.cast %x {to = f4E2M1FN}
  // expected-error @below {{tensor<M x K x f4E2M1FN> goes to memory in pairs, so its last axis must be known to be even}}
  %y = epi.kernel @k() attributes {rows = M} {
    %e = epi.exp %q
    epi.yield %e {indices = [#fgc.index<m, free mod K>]}
  }
  epi.return %y
}

// -----

// expected-error @below {{target must be one of sm_80}}
epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {target = "sm_70"} {
  %acc = epi.matmul %x, %w
  epi.return %acc
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {target = "sm_80", backend = "evt"} {
  // expected-error @below {{the evt backend cannot build for sm_80; the "cutedsl" backend can}}
  %acc = epi.matmul %x, %w
  epi.return %acc
}
