// RUN: fgc-opt %s --split-input-file --verify-diagnostics

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{tile.rows takes no arguments and must be directly inside a tile.func}}
  tile.rows @r(%s: f32) attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = ["m", "n"]}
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
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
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
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    %other = tile.matmul %z, %w {a = ["m", "k"], b = ["j", "k"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{each entry of 'partials' must be ["m" or "n", group]}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, partials = {P = ["k", K]}} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N, p = N}} {
    %v = tile.load %x {index = ["m", "n"]}
    %u = tile.load %x {index = ["m", "p"]}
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
  %v = tile.load %x {index = ["m", "n"]}
  epi.return %x
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{'q' is not a factor over the coordinates m, n}}
    %v = tile.load %x {index = ["m", "q"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{is not a factor}}
    %v = tile.load %x {index = ["m", [[2, 2]]]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{'index' needs a tensor and one entry for each axis, not tensor<M x N x f32>}}
    %v = tile.load %x {index = ["m"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %h: tensor<N x K x f16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}} {
    // expected-error @below {{tile.matmul takes two operands of bf16, f16, f32, fp8, fp4 or bytes}}
    %acc = tile.matmul %x, %h {a = ["m", "k"], b = ["j", "k"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{tile.matmul must be inside a tile.gemm}}
    %acc = tile.matmul %x, %x {a = ["m", "k"], b = ["j", "k"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}} {
    // expected-error @below {{'columns' must hold all of n, and a part for each result}}
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"], columns = [[["part", 2], "n"]]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = ["m", "n"]}
    // expected-error @below {{the computed indices of tile.load must be i64}}
    %u = tile.load %x, %v {index = [[["%0", 1, M]], "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{the index of tile.index has one axis}}
    %i = tile.index {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{tile.store moves at least one value, each of type f32}}
    tile.store %out, 1 {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{the index of 2 values must end with the factor [0, 2]}}
    %a, %b = tile.load %x {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = ["m", "n"]}
    // expected-error @below {{tile.store writes to a tile.buffer}}
    tile.store %x, %v {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = ["m", "n"]}
    // expected-error @below {{tile.pick takes an i1 and scalars of one type}}
    %p = tile.pick %v, %v
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = ["m", "n"]}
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
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    // expected-error @below {{tile.reduce in a tile.gemm needs 'group'}}
    %r = tile.reduce %acc {kind = "sum"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @r() attributes {domain = {m = M, n = N}} {
    %v = tile.load %x {index = ["m", []]}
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

// expected-error @below {{nothing binds the size P}}
tile.func @f(%x: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  %t = tile.buffer : tensor<P x f32>
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x 128 x f8E4M3FN>, %w: tensor<128 x N x f8E4M3FN>, %s: tensor<1 x 1 x f32>, %ends: tensor<G x i32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = 128}} {
    // expected-error @below {{tile.matmul takes ends with 'cut', and two scales with their indices and blocks}}
    %acc = tile.matmul %x, %w, %ends {a = ["m", "k"], b = ["k", "j"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x 128 x f8E4M3FN>, %w: tensor<128 x N x f8E4M3FN>, %s: tensor<1 x 1 x f32>, %ends: tensor<G x i32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = 128}} {
    // expected-error @below {{the ends of tile.matmul must be a vector of i32}}
    %acc = tile.matmul %x, %w, %s {a = ["m", "k"], b = ["k", "j"], cut = "m"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x 128 x f8E4M3FN>, %w: tensor<128 x N x f8E4M3FN>, %s: tensor<1 x 1 x f32>, %ends: tensor<G x i32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = 128}} {
    // expected-error @below {{along K they must be multiples of 128}}
    %acc = tile.matmul %x, %w, %s, %s {a = ["m", "k"], b = ["k", "j"], scale_a = [[], []], scale_b = [[], []], block_a = [1, 32], block_b = [32, 1]}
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
  // expected-error @below {{where groups cut m, tile.gemm has no batch and cannot reduce along m}}
  tile.gemm @k() attributes {domain = {m = M, n = N, k = 128}} {
    %acc = tile.matmul %x, %w, %ends {a = ["m", "k"], b = ["k", "j"], cut = "m"}
    %sum = tile.reduce %acc {kind = "sum", group = [2, 1]}
  }
  tile.return %out
}
