// RUN: fgc-opt %s --split-input-file --verify-diagnostics
// epi.kernel and epi.yield.

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{epi.kernel gives 1 result, not 2}}
  %out, %more = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    epi.yield %acc {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{ends with epi.yield}}
  epi.kernel @k() {
    %acc = epi.matmul %x, %w
  }
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{takes no arguments}}
  %out = epi.kernel @k(%t: f32) {
    %acc = epi.matmul %x, %w
    epi.yield %acc {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() attributes {rows = M} {
    // expected-error @below {{epi.kernel cannot be inside an epi.kernel}}
    %inner = epi.kernel @inner() {
      %acc = epi.matmul %x, %w
      epi.yield %acc {indices = [#fgc.index<m, n>]}
    }
    epi.yield %inner {indices = [#fgc.index<m, free mod N>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    epi.yield %acc {indices = [#fgc.index<m, n>]}
  }
  // expected-error @below {{%acc is not defined}}
  epi.return %acc
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{epi.kernel has either one matmul or epi.gemm, or the attribute 'rows'}}
  %out = epi.kernel @k() {
    epi.yield %r {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{epi.kernel has either one matmul or epi.gemm, or the attribute 'rows'}}
  %out = epi.kernel @k() attributes {rows = M} {
    %acc = epi.matmul %x, %w
    epi.yield %acc {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{epi.kernel has either one matmul or epi.gemm}}
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    %other = epi.matmul %x, %w
    epi.yield %acc {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%s: f32) {
  // expected-error @below {{size Q must appear in an argument}}
  %out = epi.kernel @k() attributes {rows = Q} {
    epi.yield %s {indices = [#fgc.index<>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{the size N is already bound}}
  %out = epi.kernel @k() attributes {partials = {N = ["n", N]}} {
    %acc = epi.matmul %x, %w
    epi.yield %acc {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{size Q must appear in an argument}}
  %out = epi.kernel @k() attributes {partials = {P0 = ["n", Q]}} {
    %acc = epi.matmul %x, %w
    epi.yield %acc {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  // expected-error @below {{must be a dictionary, each value ["m" or "n", group]}}
  %out = epi.kernel @k() attributes {partials = {P0 = ["k", K]}} {
    %acc = epi.matmul %x, %w
    epi.yield %acc {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{only a GEMM's kernel has tiles for 'partials' to count}}
  %out = epi.kernel @k() attributes {rows = M, partials = {P0 = ["n", N]}} {
    epi.yield %r {indices = [#fgc.index<m, free mod N>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    // expected-error @below {{epi.reduce runs in a row kernel; a GEMM's kernel takes epi.local_reduce}}
    %y = epi.reduce %acc {kind = "sum", axes = [1]}
    epi.yield %y {indices = [#fgc.index<m, ()>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %shares: tensor<M x P x f32>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    // expected-error @below {{epi.combine runs in a row kernel}}
    %y = epi.combine %shares {kind = "sum", group_size = 4, share_axis = 1} : tensor<M x 1 x f32>
    epi.yield %y {indices = [#fgc.index<m, ()>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    // expected-error @below {{inside a kernel, epi.local_reduce needs a GEMM and the attribute 'index'}}
    %y = epi.local_reduce %acc {kind = "sum", group = [1, N]}
    epi.yield %y {indices = [#fgc.index<m, ()>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    // expected-error @below {{#fgc.index<n, m> does not reach each element of tensor<M x N x f32>}}
    %y = epi.local_reduce %acc {kind = "sum", group = [1, N], index = #fgc.index<n, m>}
    epi.yield %y {indices = [#fgc.index<m, ()>]}
  }
  epi.return %out
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  %out = epi.kernel @k() attributes {rows = M} {
    // expected-error @below {{inside a kernel, epi.partial_reduce needs a GEMM}}
    %p = epi.partial_reduce %r {kind = "sum", group = [1, N], index = #fgc.index<m, n>, shares = 4, share_axis = 1}
    epi.yield %p
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() attributes {partials = {P0 = ["n", N]}} {
    %acc = epi.matmul %x, %w
    // expected-error @below {{a kernel can only yield the results of epi.partial_reduce, once each}}
    %p = epi.partial_reduce %acc {kind = "sum", group = [1, N], index = #fgc.index<m, n>, shares = P0, share_axis = 1}
    %y = epi.exp %p
    epi.yield %p
  }
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() attributes {partials = {P0 = ["n", N]}} {
    %acc = epi.matmul %x, %w
    %p = epi.partial_reduce %acc {kind = "sum", group = [1, N], index = #fgc.index<m, n>, shares = P0, share_axis = 1}
    epi.yield %p
  }
  // expected-error @below {{a result cannot have the size P0, which a schedule decides; use epi.combine}}
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %first, %out = epi.kernel @k() attributes {partials = {P0 = ["n", N]}} {
    %acc = epi.matmul %x, %w
    %p = epi.partial_reduce %acc {kind = "sum", group = [1, N], index = #fgc.index<m, n>, shares = P0, share_axis = 1}
    // expected-error @below {{epi.yield needs an index for each value, and then each epi.partial_reduce's results}}
    epi.yield %p, %acc {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    // expected-error @below {{epi.yield needs an index for each value, and then each epi.partial_reduce's results}}
    epi.yield %acc
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    // expected-error @below {{epi.yield needs an index for each value, and then each epi.partial_reduce's results}}
    epi.yield %acc {indices = [#fgc.index<m, n>, #fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  // expected-error @below {{epi.yield cannot be inside an epi.func}}
  epi.yield %r
  epi.return %r
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    // expected-error @below {{epi.yield must be the last op of an epi.kernel}}
    epi.yield %acc {indices = [#fgc.index<m, n>]}
    epi.yield %acc {indices = [#fgc.index<m, n>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    // expected-error @below {{#fgc.index<m> does not reach each element of tensor<M x N x f32> from this kernel's points}}
    epi.yield %acc {indices = [#fgc.index<m>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %sq: tensor<M x M x f32>) {
  %first, %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    // expected-error @below {{#fgc.index<m, m> does not reach each element of tensor<M x M x f32>}}
    epi.yield %acc, %sq {indices = [#fgc.index<m, n>, #fgc.index<m, m>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    // expected-error @below {{#fgc.index<m, (n mod 3, n floordiv 3)> does not reach each element of }}
    epi.yield %acc {indices = [#fgc.index<m, (n mod 3, n floordiv 3)>]}
  }
  epi.return %out
}

// -----

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    // expected-error @below {{'free mod N' is not a factor over b, m, n, part}}
    epi.yield %acc {indices = [#fgc.index<m, free mod N>]}
  }
  epi.return %out
}

// -----

epi.func @f(%r: tensor<M x N x f32>) {
  %out = epi.kernel @k() attributes {rows = M} {
    // expected-error @below {{'free' must be written 'free mod SIZE'}}
    epi.yield %r {indices = [#fgc.index<m, free>]}
  }
  epi.return %out
}

// -----

// A store rearranges only the kernel's own to_blocked.
epi.func @f(%r: tensor<M x N x f32>) {
  %blocked = epi.to_blocked %r
  %out = epi.kernel @k() attributes {rows = M} {
    // expected-error @below {{#fgc.index<m, free mod N> does not reach each element of }}
    epi.yield %blocked {indices = [#fgc.index<m, free mod N>]}
  }
  epi.return %out
}

// -----

// Two 4-bit values share a byte. Here they would lie in different rows of the accumulator.
epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = epi.kernel @k() {
    %acc = epi.matmul %x, %w
    %t = epi.transpose %acc
    %q = epi.cast %t {to = f4E2M1FN}
    // expected-error @below {{tensor<N x M x f4E2M1FN> goes to memory in pairs, and one thread must hold each pair}}
    epi.yield %q {indices = [#fgc.index<n, m>]}
  }
  epi.return %out
}

// -----

epi.func @f(%s: f32) {
  %out = epi.kernel @k() attributes {rows = 1} {
    %q = epi.cast %s {to = f4E2M1FN}
    // expected-error @below {{goes to memory in pairs}}
    epi.yield %q {indices = [#fgc.index<>]}
  }
  %y = epi.exp %out
  epi.return %y
}
