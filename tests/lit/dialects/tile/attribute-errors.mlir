// RUN: fgc-opt %s --split-input-file --verify-diagnostics
// The typed attributes.

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{attribute 'index' of tile.load must be a #fgc.index}}
    %v = tile.load %r {index = "m, n"}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{but found '+'}}
    %v = tile.load %r {index = #fgc.index<m, n + 1>}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{but found 'floordiv'}}
    %v = tile.load %r {index = #fgc.index<m, n mod 8 floordiv 2>}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{expected tile(m), tile(n), or operand(0) and so on}}
    %v = tile.load %r {index = #fgc.index<m, warp(n)>}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{'tile(n) mod N' is not a factor over m, n}}
    %v = tile.load %r {index = #fgc.index<m, tile(n) mod N>}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{'operand(0) mod M' is not a factor over m, n}}
    %v = tile.load %r {index = #fgc.index<operand(0) mod M, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{in 'n floordiv M', N is not a multiple of M}}
    %v = tile.load %r {index = #fgc.index<m, n floordiv M>}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{in 'n floordiv 0', N is not a multiple of 0}}
    %v = tile.load %r {index = #fgc.index<m, n floordiv 0>}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{'1' is not a constant factor, such as '1 mod 2'}}
    %v = tile.load %r {index = #fgc.index<m, 1>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{'tile(n)' needs a size, as in 'tile(n) mod SIZE'}}
    tile.store %out, %acc {index = #fgc.index<m, tile(n)>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    // expected-error @below {{the size of 'part mod N' must be a positive integer}}
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>, columns = #fgc.index<part mod N>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      // expected-error @below {{unknown attribute '#tile.shedule'}}
      schedule = #tile.shedule<{tile_m = 128, tile_n = 128, pingpong = true}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      // expected-error @below {{#tile.schedule needs the field 'tile_n': one of 16, 32, ..., 256}}
      schedule = #tile.schedule<{tile_m = 128, pingpong = true}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      // expected-error @below {{#tile.schedule has no field 'tile_k'; it takes tile_m, tile_n, pingpong,}}
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true, tile_k = 64}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      // expected-error @below {{field 'pingpong' of #tile.schedule must be true or false}}
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = 1}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      // expected-error @below {{field 'tile_m' of #tile.schedule must be one of 16, 32, ..., 256}}
      schedule = #tile.schedule<{tile_m = 100, tile_n = 128, pingpong = true}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      // expected-error @below {{panel is another name for raster_swizzle; give one of them}}
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true, panel = 4, raster_swizzle = 8}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{attribute 'schedule' of tile.gemm must be a #tile.schedule}}
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}, schedule = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      // expected-error @below {{field 'a' of #tile.majors must be one of "k", "m"}}
      majors = #tile.majors<{a = "n", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      // expected-error @below {{#tile.majors needs the field 'b'}}
      majors = #tile.majors<{a = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{#tile.launch needs the field 'threads'}}
  tile.launch %out {source = "", launch = #tile.launch<{cluster = 1, shared_bytes = 0, work = M, spread = 1, limited = [], sizes = [], views = []}>}
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{field 'threads' of #tile.launch must be a non-negative integer}}
  tile.launch %out {source = "", launch = #tile.launch<{threads = M, cluster = 1, shared_bytes = 0, work = M, spread = 1, limited = [], sizes = [], views = []}>}
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{field 'views' of #tile.launch must be a list, each item a #tile.view}}
  tile.launch %out {source = "", launch = #tile.launch<{threads = 256, cluster = 1, shared_bytes = 0, work = M, spread = 1, limited = [], sizes = [], views = [1]}>}
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{field 'swizzle' of #tile.view must be one of 16, 32, 64, 128}}
  tile.launch %out {source = "", launch = #tile.launch<{threads = 256, cluster = 1, shared_bytes = 0, work = M, spread = 1, limited = [], sizes = [], views = [#tile.view<{origin = [0], dims = [[[0, 1, M]]], box = [64], swizzle = 48}>]}>}
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{field 'dims' of #tile.view must be a list, each item a list, each item [axis, step, size]}}
  tile.launch %out {source = "", launch = #tile.launch<{threads = 256, cluster = 1, shared_bytes = 0, work = M, spread = 1, limited = [], sizes = [], views = [#tile.view<{origin = [0], dims = [[[0, M]]], box = [64], swizzle = 128}>]}>}
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{#tile.view needs the field 'box'}}
  tile.launch %out {source = "", launch = #tile.launch<{threads = 256, cluster = 1, shared_bytes = 0, work = M, spread = 1, limited = [], sizes = [], views = [#tile.view<{origin = [0], dims = [[[0, 1, M]]], swizzle = 128}>]}>}
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{nothing binds the size Q}}
  tile.launch %out {source = "", launch = #tile.launch<{threads = 256, cluster = 1, shared_bytes = 0, work = M, spread = 1, limited = [], sizes = [], views = [#tile.view<{origin = [0], dims = [[[0, 1, Q]]], box = [64], swizzle = 128}>]}>}
  tile.return %out
}
