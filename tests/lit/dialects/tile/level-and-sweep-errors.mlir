// RUN: fgc-opt %s --split-input-file --verify-diagnostics
// A reduction's level must hold its group under the schedule, and a sweep must have its operands.

// A thread holds two adjacent columns.
tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "n"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{the level "thread" is too low: groups of 1 x 32 need "warp" under this schedule}}
    %y = tile.reduce %acc {kind = "sum", group = [1, 32], level = "thread"}
  }
  tile.return %out
}

// -----

// A warp holds 16 rows.
tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "n"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{the level "warp" is too low: groups of 32 x 1 need "block" under this schedule}}
    %y = tile.reduce %acc {kind = "sum", group = [32, 1], level = "warp"}
  }
  tile.return %out
}

// -----

// With two warps across the tile, a group of all its columns leaves the warp.
tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {target = "sm_80"} {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = false, mainloop = "mma_sync", warps_m = 2, warps_n = 2, stage_depth = 64}>,
      majors = #tile.majors<{a = "k", b = "n"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{the level "warp" is too low: groups of 1 x 128 need "block" under this schedule}}
    %y = tile.reduce %acc {kind = "sum", group = [1, 128], level = "warp"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 512}} {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true, cluster_n = 4}>,
      majors = #tile.majors<{a = "k", b = "n"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{the level "block" is too low: groups of 1 x N need "cluster" under this schedule}}
    %y = tile.reduce %acc {kind = "sum", group = [1, N], level = "block"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "n"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{the level "block" is too low: groups of 1 x N need "grid" under this schedule}}
    %y = tile.reduce %acc {kind = "sum", group = [1, N], partial = true, level = "block"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "n"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{the level "cluster" is only for whole rows that a cluster shares}}
    %y = tile.reduce %acc {kind = "sum", group = [1, 32], level = "cluster"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K},
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>,
      majors = #tile.majors<{a = "k", b = "n"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{the level "grid" is only for partial results}}
    %y = tile.reduce %acc {kind = "sum", group = [1, 32], level = "grid"}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    %v = tile.load %r {index = #fgc.index<m, n>}
    // expected-error @below {{a tile.rows has no clusters, so it lacks the level "cluster"}}
    %y = tile.reduce %v {kind = "sum", over = "n", level = "cluster"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{must be one of "thread", "warp", "block", "cluster", "grid"}}
    %y = tile.reduce %acc {kind = "sum", group = [1, 32], level = "lane"}
  }
  tile.return %out
}

// -----

// A reduction's result exists only after the sweep that feeds it.
tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    %y = tile.reduce %acc {kind = "sum", group = [1, 32], sweep = 0}
    %z = epi.sub %acc, %y
    // expected-error @below {{sweep 0 is too early: the operands exist from sweep 1}}
    tile.store %out, %z {index = #fgc.index<m, n>, sweep = 0}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    %y = tile.reduce %acc {kind = "sum", group = [1, 32]}
    // expected-error @below {{sweep 0 is too early: the operands exist from sweep 1}}
    %z = tile.reduce %y {kind = "sum", group = [32, 1], sweep = 0}
  }
  tile.return %out
}

// -----

// A reduction that is put off puts off what uses it.
tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    %y = tile.reduce %acc {kind = "sum", group = [1, 32], sweep = 1}
    // expected-error @below {{sweep 1 is too early: the operands exist from sweep 2}}
    tile.store %out, %y {index = #fgc.index<m, n>, sweep = 1}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{cannot need 1001 sweeps}}
    tile.store %out, %acc {index = #fgc.index<m, n>, sweep = 1000}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{attribute 'sweep' of tile.store must be a non-negative integer}}
    tile.store %out, %acc {index = #fgc.index<m, n>, sweep = -1}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{epi.exp has no attribute 'sweep'}}
    %y = epi.exp %acc {sweep = 1}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    %v = tile.load %r {index = #fgc.index<m, n>}
    // expected-error @below {{only a tile.gemm has sweeps}}
    tile.store %out, %v {index = #fgc.index<m, n>, sweep = 0}
  }
  tile.return %out
}
