// RUN: fgc-opt %s --split-input-file --verify-diagnostics

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{tile.rows takes no arguments and must be directly inside a tile.func}}
  tile.rows @r(%s: f32) attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{tile.buffer cannot be inside a kernel}}
    %t = tile.buffer : tensor<M x f32>
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{epi.exp takes scalars inside a kernel; use tile.load}}
    %e = epi.exp %x
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the domain of tile.gemm has m, n, k and perhaps b}}
  tile.gemm @g() attributes {domain = {m = M, n = N}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{tile.gemm needs a tile.matmul}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}} {
    %one = epi.constant {value = 1.0}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %z: tensor<M x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{several must share A and their parts}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    %other = tile.matmul %z, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{'partials' of tile.gemm must be a dictionary, each value ["m" or "n", group]}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, partials = {P = ["k", K]}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N, p = N}} {
    %v = tile.load %x {index = #fgc.index<m, n>}
    %u = tile.load %x {index = #fgc.index<m, p>}
    // expected-error @below {{epi.add mixes the loops of a tile.rows}}
    %s = epi.add %v, %u
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the domain of tile.rows has m, and a name for each loop}}
  tile.rows @r() attributes {domain = {n = N}} {
    %one = epi.constant {value = 1.0}
  }
  tile.return %out
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{tile.load cannot be inside an epi.func}}
  %v = tile.load %x {index = #fgc.index<m, n>}
  epi.return %x
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{'q' is not a factor over m, n}}
    %v = tile.load %x {index = #fgc.index<m, q>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{'2 mod 2' is not a constant factor, such as '1 mod 2'}}
    %v = tile.load %x {index = #fgc.index<m, 2 mod 2>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{'index' needs a tensor and one entry for each axis, not tensor<M x N x f32>}}
    %v = tile.load %x {index = #fgc.index<m>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %h: tensor<N x K x f16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}} {
    // expected-error @below {{tile.matmul takes two operands of bf16, f16, f32, fp8, fp4 or bytes}}
    %acc = tile.matmul %x, %h {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{tile.matmul must be inside a tile.gemm}}
    %acc = tile.matmul %x, %x {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}} {
    // expected-error @below {{'columns' must hold all of n, and a part for each result}}
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>, columns = #fgc.index<(part mod 2, n)>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = #fgc.index<m, n>}
    // expected-error @below {{the computed indices of tile.load must be i64}}
    %u = tile.load %x, %v {index = #fgc.index<operand(0) mod M, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{the index of tile.index has one axis}}
    %i = tile.index {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{tile.store moves at least one value, each of type f32}}
    tile.store %out, 1 {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{the index of 2 values must end with the factor '0 mod 2'}}
    %a, %b = tile.load %x {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = #fgc.index<m, n>}
    // expected-error @below {{tile.store writes to a tile.buffer}}
    tile.store %x, %v {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = #fgc.index<m, n>}
    // expected-error @below {{tile.pick takes an i1 and scalars of one type}}
    %p = tile.pick %v, %v
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = #fgc.index<m, n>}
    %h = epi.cast %v {to = bf16}
    // expected-error @below {{tile.reduce takes f32, i32 or i64, not bf16}}
    %r = tile.reduce %h {kind = "sum", over = "n"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    // expected-error @below {{tile.reduce in a tile.gemm needs 'group'}}
    %r = tile.reduce %acc {kind = "sum"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = #fgc.index<m, ()>}
    // expected-error @below {{tile.reduce in a tile.rows needs 'over', naming one of its loops}}
    %r = tile.reduce %v {kind = "sum", over = "m"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{tile.buffer needs a tensor result type}}
  %t = tile.buffer : f32
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{tile.return takes distinct tile.buffer values}}
  tile.return %x
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x f32>
  // expected-error @below {{tile.return takes distinct tile.buffer values}}
  tile.return %out, %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{a tile.func holds buffers and kernels, and ends with tile.return}}
  %e = epi.exp %x
  tile.return %out
}

// -----

// expected-error @below {{@f must end with tile.return}}
tile.func @f(%x: tensor<M x N x f32>) {
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{nothing binds the size P}}
  %t = tile.buffer : tensor<P x f32>
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x 128 x f8E4M3FN>, %w: tensor<128 x N x f8E4M3FN>, %s: tensor<1 x 1 x f32>, %ends: tensor<G x i32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = 128}} {
    // expected-error @below {{tile.matmul takes ends with 'grouped_axis', and two scales with their indices and blocks}}
    %acc = tile.matmul %x, %w, %ends {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x 128 x f8E4M3FN>, %w: tensor<128 x N x f8E4M3FN>, %s: tensor<1 x 1 x f32>, %ends: tensor<G x i32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = 128}} {
    // expected-error @below {{the ends of tile.matmul must be a vector of i32}}
    %acc = tile.matmul %x, %w, %s {a = #fgc.index<m, k>, b = #fgc.index<k, j>, grouped_axis = "m"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x 128 x f8E4M3FN>, %w: tensor<128 x N x f8E4M3FN>, %s: tensor<1 x 1 x f32>, %ends: tensor<G x i32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = 128}} {
    // expected-error @below {{along K they must be multiples of 128}}
    %acc = tile.matmul %x, %w, %s, %s {a = #fgc.index<m, k>, b = #fgc.index<k, j>, scale_a = #fgc.index<(), ()>, scale_b = #fgc.index<(), ()>, block_a = [1, 32], block_b = [32, 1]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x 128 x f8E4M3FN>, %w: tensor<128 x N x f8E4M3FN>, %s: tensor<1 x 1 x f32>, %ends: tensor<G x i32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = 128}} {
    // expected-error @below {{tile.group takes a vector of i32 and an i64}}
    %group = tile.group %ends, %s
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x 128 x f8E4M3FN>, %w: tensor<128 x N x f8E4M3FN>, %s: tensor<1 x 1 x f32>, %ends: tensor<G x i32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{where groups divide m, tile.gemm has no batch and cannot reduce along m}}
  tile.gemm @k() attributes {domain = {m = M, n = N, k = 128}} {
    %acc = tile.matmul %x, %w, %ends {a = #fgc.index<m, k>, b = #fgc.index<k, j>, grouped_axis = "m"}
    %sum = tile.reduce %acc {kind = "sum", group = [2, 1]}
  }
  tile.return %out
}

// -----

// An index may not run past its tensor.
tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{'index' runs over N elements along axis 0 of tensor<M x N x f32>}}
    tile.store %out, %acc {index = #fgc.index<n, m>}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>, %b: tensor<N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{'index' runs over 2*N elements along axis 0 of tensor<N x f32>}}
    %v = tile.load %b {index = #fgc.index<(1 mod 2, n)>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    // expected-error @below {{'b' runs over N elements along axis 0 of tensor<K x N x bf16>}}
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    // expected-error @below {{'a' must hold all of m and all of k, once each}}
    %acc = tile.matmul %x, %w {a = #fgc.index<m, ()>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %ends: tensor<G x i32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    // expected-error @below {{groups along k are the batches, so the domain needs b = G}}
    %acc = tile.matmul %x, %w, %ends {a = #fgc.index<m, k>, b = #fgc.index<k, j>, grouped_axis = "k"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{'k' is not a factor over m, n, tile(m), tile(n)}}
    tile.store %out, %acc {index = #fgc.index<m, n>, per = #fgc.index<k>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{tile.reduce in a tile.gemm takes no 'over'}}
    %y = tile.reduce %acc {kind = "sum", group = [1, 8], over = "n"}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    %v = tile.load %r {index = #fgc.index<m, n>}
    // expected-error @below {{tile.reduce in a tile.rows takes no 'partial'}}
    %y = tile.reduce %v {kind = "sum", over = "n", partial = true}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{a step of 3 does not divide a group of 8}}
    %y = tile.reduce %acc {kind = "sum", group = [1, 8], step = [1, 3]}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    %v = tile.load %r {index = #fgc.index<m, n>}
    // expected-error @below {{only the loads and stores of a GEMM's kernel take 'via'}}
    tile.store %out, %v {index = #fgc.index<m, n>, via = "tma"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{evt.next_sweep cannot be inside tile.gemm}}
    evt.next_sweep
  }
  tile.return %out
}

// -----

// expected-error @below {{[0, 2] in 'in_place' is not a result and an argument of one type}}
tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {in_place = [[0, 2]]} {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

// expected-error @below {{[0, 1] in 'in_place' is not a result and an argument of one type}}
tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {in_place = [[0, 1]]} {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

// expected-error @below {{'in_place' of tile.func must be a list, each item [result, argument]}}
tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {in_place = [[0]]} {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

// expected-error @below {{nothing binds the size P}}
tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {derived = {P = 2*P}} {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the size N is already bound}}
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}, partials = {N = ["m", M]}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}
