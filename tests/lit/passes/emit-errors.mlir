// Hand-written schedules and routes are checked again before anything is printed.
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
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    tile.store %out, %acc {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the schedule is not valid: it lacks tile_n}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, pingpong = true}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    tile.store %out, %acc {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the schedule is not valid: a schedule has no field 'tile_k'}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_k = 64}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    tile.store %out, %acc {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the schedule is not valid: pingpong must be true or false, not 1}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {pingpong = 1}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    tile.store %out, %acc {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the schedule is not valid: tile_m must be one of 16, 32, 64, 128, 192, 256, not 100}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 100}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    tile.store %out, %acc {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the accumulator does not fit the registers}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 256, tile_n = 256, pingpong = false}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    tile.store %out, %acc {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{a cluster has at most 8 blocks}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 64, tile_n = 64, pingpong = true, cluster_m = 2, cluster_n = 8}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    tile.store %out, %acc {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{epilogue_n must divide the columns that a warp has of an accumulator}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 64, tile_n = 48, pingpong = true, epilogue_n = 32}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    tile.store %out, %acc {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{8 stages and the reductions need more than 232448 bytes}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true, stages = 8}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    tile.store %out, %acc {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{tile_n must be a multiple of 32}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 64, tile_n = 48, pingpong = true}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    %other = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    tile.store %out, %acc {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{48 columns of each part do not line up with runs of 64}}
  tile.gemm @g() attributes {domain = {m = M, n = N/2, k = K}, schedule = {tile_m = 64, tile_n = 96, pingpong = true}, k_major = [true, true]} {
    %acc, %other = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"], columns = [[["n", 64, N/128], ["part", 2], ["n", 1, 64]]]}
    tile.store %out, %acc {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the reductions' groups do not fit the tile's rows}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    %r = tile.reduce %acc {kind = "sum", group = [96, 1]}
    tile.store %out, %r {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{the reductions' groups do not fit the tile's columns}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    %r = tile.reduce %acc {kind = "sum", group = [1, 96]}
    tile.store %out, %r {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{no tile holds this kernel's contraction and reductions}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    %r = tile.reduce %acc {kind = "sum", group = [1, N]}
    tile.store %out, %r {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{bytes of shared memory, of 232448}}
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true, stages = 7, epilogue_n = 64}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    tile.store %out, %acc {index = ["m", "n"], via = "tma"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    // expected-error @below {{epi.relu cannot be printed; write it with primitive ops}}
    %y = epi.relu %acc
    tile.store %out, %y {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    // expected-error @below {{TMA cannot move this tile.store in sub-tiles 16 wide}}
    tile.store %out, %acc {index = ["m", []], via = "tma"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.gemm @g() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]}
    // expected-error @below {{only a load that depends on the column alone can go via "shared"}}
    tile.store %out, %acc {index = ["m", "n"], via = "shared"}
  }
  tile.return %out
}
