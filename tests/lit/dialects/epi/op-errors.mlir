// RUN: fgc-opt %s --split-input-file --verify-diagnostics
// Faults that inference and verification find.

// expected-error @below {{size M must appear in an argument, alone or scaled by a literal}}
epi.func @f(%x: tensor<M*N x f32>) {
  epi.return 0
}

// -----

// expected-error @below {{size N must appear in an argument}}
epi.func @f(%x: tensor<M x f32>) attributes {bounds = {N = 4}} {
  epi.return 0
}

// -----

// expected-error @below {{attribute 'bounds' of epi.func must be a dictionary}}
epi.func @f(%x: tensor<M x f32>) attributes {bounds = {M = -1}} {
  epi.return 0
}

// -----

// expected-error @below {{the host scalar %x must be f32, i32, i64 or i1}}
epi.func @f(%x: bf16) {
  epi.return 0
}

// -----

// expected-error @below {{its last axis must be even}}
epi.func @f(%x: tensor<3 x f4E2M1FN>) {
  epi.return 0
}

// -----

// expected-error @below {{a tensor has at most 8 axes, not 9}}
epi.func @f(%x: tensor<1 x 1 x 1 x 1 x 1 x 1 x 1 x 1 x 1 x f32>) {
  epi.return 0
}

// -----

// expected-error @below {{@f must end with epi.return}}
epi.func @f() {
}

// -----

epi.func @f() { epi.return 0 }
// expected-error @below {{@f is defined twice}}
epi.func @f() { epi.return 0 }

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.return must be the last op}}
  epi.return %x
  %y = epi.neg %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.return takes at least 1 operand, not 0}}
  epi.return
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.func must be at the top level}}
  epi.func @g() {
  }
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.add takes 2 operands, not 1}}
  %y = epi.add %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.neg gives 1 result, not 0}}
  epi.neg %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{2 types for 1 result}}
  %y = epi.neg %x : f32, f32
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{gives tensor<M x N x f32>, but tensor<M x N x bf16> is written}}
  %y = epi.neg %x : tensor<M x N x bf16>
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.gelu has no attribute 'approx'; it takes approximate}}
  %y = epi.gelu %x {approx = 1}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.cast needs the attribute 'to': an element type}}
  %y = epi.cast %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{attribute 'axis' of epi.iota must be an integer}}
  %y = epi.iota %x {axis = true}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.constant gives f32, but i32 is written}}
  %y = epi.constant {value = 0.5} : i32
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>, %b: tensor<M x f32>) {
  // expected-error @below {{reshape tensor<M x f32> to tensor<M x 1 x f32>}}
  %y = epi.add %x, %b
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>, %b: tensor<K x f32>) {
  // expected-error @below {{cannot broadcast tensor<M x N x f32> and tensor<K x f32>}}
  %y = epi.add %x, %b
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.and takes integers, not f32}}
  %y = epi.and %x, 1
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{the condition of epi.select must be i1}}
  %y = epi.select %x, 1, 2
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{a cast to f8E8M0FNU needs {round = "up"} or}}
  %y = epi.cast %x {to = f8E8M0FNU}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{only f8E8M0FNU takes 'round'}}
  %y = epi.cast %x {to = bf16, round = "up"}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.bitcast needs equal widths}}
  %y = epi.bitcast %x {to = f16}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x f32>) {
  // expected-error @below {{epi.transpose needs at least two axes}}
  %y = epi.transpose %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.reshape needs a tensor result type}}
  %y = epi.reshape %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{(M*N elements) to tensor<M x N/2 x f32> (M*N/2 elements)}}
  %y = epi.reshape %x : tensor<M x N/2 x f32>
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{axis 2 is out of range}}
  %a, %b = epi.split %x {axis = 2}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.split needs one result for each part}}
  epi.split %x {axis = 0}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<5 x f32>) {
  // expected-error @below {{cannot split an axis of size 5 into 2 equal parts}}
  %a, %b = epi.split %x {axis = 0}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{epi.concat joins parts that differ only along its axis}}
  %y = epi.concat %x, %w {axis = 0}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{the table of epi.gather needs at least one axis}}
  %y = epi.gather 1.0, 0
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{the index of epi.gather must hold integers}}
  %y = epi.gather %x, %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x f32>) {
  // expected-error @below {{epi.to_blocked needs two axes}}
  %y = epi.to_blocked %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{none twice}}
  %y = epi.reduce %x {kind = "sum", axes = [1, -1]}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{must be one of "sum", "mean"}}
  %y = epi.reduce %x {kind = "median", axes = [1]}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{needs operands with at least two axes}}
  %y = epi.matmul %x, %w
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  // expected-error @below {{transpose the second operand}}
  %y = epi.matmul %x, %w
  epi.return %x
}

// -----

epi.func @f(%x: tensor<B x M x K x bf16>, %w: tensor<C x K x N x bf16>) {
  // expected-error @below {{cannot broadcast the leading dimensions}}
  %y = epi.matmul %x, %w
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x f16>) {
  // expected-error @below {{cannot multiply bf16 by f16}}
  %y = epi.matmul %x, %w
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x f32>, %w: tensor<K x N x f32>) {
  // expected-error @below {{f32 operands need {precision = "tf32"},}}
  %y = epi.matmul %x, %w
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{'precision' is for f32 operands}}
  %y = epi.matmul %x, %w {precision = "tf32"}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{'fast_accum' is for fp8 operands}}
  %y = epi.matmul %x, %w {fast_accum = true}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x f8E4M3FN>, %w: tensor<K x N x f8E4M3FN>, %sa: tensor<M x K/128 x f32>, %sb: tensor<K x N x f32>) {
  // expected-error @below {{must be tensor<K/128 x ceildiv(N, 128) x f32>, not}}
  %y = epi.scaled_matmul %x, %w, %sa, %sb {block_a = [1, 128], block_b = [128, 128]}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x f8E4M3FN>, %w: tensor<K x N x f8E4M3FN>, %sa: tensor<M x K x i32>, %sb: tensor<K x N x f32>) {
  // expected-error @below {{scaled operands and their scales are floats}}
  %y = epi.scaled_matmul %x, %w, %sa, %sb {block_a = [1, 1], block_b = [1, 1]}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x f8E4M3FN>, %w: tensor<K x N x f8E4M3FN>, %sa: tensor<M x K x f32>, %sb: tensor<K x N x f32>) {
  // expected-error @below {{must be two positive integers}}
  %y = epi.scaled_matmul %x, %w, %sa, %sb {block_a = [0, 1], block_b = [1, 1]}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %e: tensor<G x i64>) {
  // expected-error @below {{group ends must be a vector of i32}}
  %y = epi.grouped_matmul %x, %w, %e
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<H x K x N x bf16>, %e: tensor<G x i32>) {
  // expected-error @below {{takes [M, K] by [G, K, N] or by [K, N]}}
  %y = epi.grouped_matmul %x, %w, %e
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %e: tensor<G x i32>) {
  // expected-error @below {{takes 3 or 5 operands, not 4}}
  %y = epi.grouped_matmul %x, %w, %e, %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %e: tensor<G x i32>) {
  // expected-error @below {{with scales needs the attribute 'block_a'}}
  %y = epi.grouped_matmul %x, %w, %e, %x, %w
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %e: tensor<G x i32>) {
  // expected-error @below {{has scaling attributes but no scales}}
  %y = epi.grouped_matmul %x, %w, %e {block_a = [1, 1]}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<G x i32>) {
  // expected-error @below {{epi.group_index gives a vector}}
  %y = epi.group_index %x : tensor<G x G x i32>
  epi.return %x
}

// -----

epi.func @f(%x: tensor<G x i32>) {
  // expected-error @below {{size M must appear in an argument}}
  %y = epi.group_index %x : tensor<M x i32>
  epi.return %x
}

// -----

// The notes of earlier releases still parse, but only with values of the kinds that those wrote.
epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{attribute 'factors' of epi.matmul must be an index}}
  %y = epi.matmul %x, %w {factors = "banana"}
  epi.return %y
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{attribute 'group' of epi.reduce must be {m, n, partial}}}
  %y = epi.reduce %r {kind = "sum", axes = [1], group = [1, N]}
  epi.return %y
}

// -----

// expected-error @below {{attribute 'backend' of epi.func must be one of "cutedsl", "evt"}}
epi.func @f(%s: f32) attributes {backend = "triton"} {
  epi.return %s
}
