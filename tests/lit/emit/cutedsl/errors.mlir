// Hand-written schedules and copy kinds are checked again before anything is printed.
// RUN: fgc-opt %s --split-input-file --verify-diagnostics -p 'emit-cutedsl'

// expected-error @below {{emit-cutedsl takes tile.func; run convert-epi-to-tile first}}
epi.func @f(%x: tensor<M x N x f32>) {
  epi.return %x
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{emit-cutedsl needs a schedule; run select-schedule first}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the accumulator does not fit the registers}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 256, tile_n = 256, pingpong = false}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{a cluster has at most 8 CTAs}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 64, tile_n = 64, pingpong = true, cluster_m = 2, cluster_n = 8}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{epilogue_n must divide the columns that a warp has of an accumulator}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 64, tile_n = 48, pingpong = true, epilogue_n = 32}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{8 stages and the reductions need more than 232448 bytes}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true, stages = 8}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{tile_n must be a multiple of 32}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 64, tile_n = 48, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    %other = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{48 columns of each part do not line up with runs of 64}}
  tile.gemm @g() attributes {domain = {m = M, n = N/2, k = K},
      schedule = #tile.schedule<{tile_m = 64, tile_n = 96, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc, %other = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>, columns = #fgc.index<(n floordiv 64 mod N/128, part mod 2, n mod 64)>}
    tile.store %out, %acc {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the reductions' groups do not fit the tile's rows}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    %r = tile.reduce %acc {kind = "sum", group = [96, 1]}
    tile.store %out, %r {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the reductions' groups do not fit the tile's columns}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    %r = tile.reduce %acc {kind = "sum", group = [1, 96]}
    tile.store %out, %r {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{a tile needs literal sizes or bounds for this kernel's runs of columns and its groups}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    %r = tile.reduce %acc {kind = "sum", group = [1, N]}
    tile.store %out, %r {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{bytes of shared memory, of 232448}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true, stages = 7, epilogue_n = 64}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    tile.store %out, %acc {index = #fgc.index<m, n>, via = "tma"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    // expected-error @below {{epi.relu cannot be printed; write it with primitive ops}}
    %y = epi.relu %acc
    tile.store %out, %y {index = #fgc.index<m, n>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    // expected-error @below {{TMA cannot move this tile.store in sub-tiles 16 wide}}
    tile.store %out, %acc {index = #fgc.index<m, ()>, via = "tma"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "k"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<j, k>}
    // expected-error @below {{only a load that runs of rows share can go via "shared"}}
    tile.store %out, %acc {index = #fgc.index<m, n>, via = "shared"}
  }
  tile.return %out
}
