// passes:
epi.func @layernorm(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %g: tensor<N x bf16>, %b: tensor<N x bf16>) attributes {bounds = {N = 2048}} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt : tensor<M x N x f32>
  %mean = epi.reduce %acc {kind = "mean", axes = [1]} : tensor<M x 1 x f32>
  %centred = epi.sub %acc, %mean : tensor<M x N x f32>
  %square = epi.mul %centred, %centred : tensor<M x N x f32>
  %power = epi.reduce %square {kind = "mean", axes = [1]} : tensor<M x 1 x f32>
  %0 = epi.constant {value = 1e-05} : f32
  %safe = epi.add %power, %0 : tensor<M x 1 x f32>
  %inverse = epi.rsqrt %safe : tensor<M x 1 x f32>
  %unit = epi.mul %centred, %inverse : tensor<M x N x f32>
  %weighted = epi.mul %unit, %g : tensor<M x N x f32>
  %z = epi.add %weighted, %b : tensor<M x N x f32>
  %y = epi.cast %z {to = bf16} : tensor<M x N x bf16>
  epi.return %y
}

// -----
// passes: decompose,canonicalize,cse,analyze-broadcast,group-local-reduce,contract-outputs,partition-kernels
epi.func @layernorm(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %g: tensor<N x bf16>, %b: tensor<N x bf16>) attributes {bounds = {N = 2048}, kernels = ["gemm"]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt {factors = ["m", "n"], kernel = 0} : tensor<M x N x f32>
  %mean = epi.reduce %acc {kind = "mean", axes = [1], factors = ["m", []], group = {m = 1, n = N, partial = false}, kernel = 0} : tensor<M x 1 x f32>
  %centred = epi.sub %acc, %mean {factors = ["m", "n"], broadcast = ["tile", "column"], kernel = 0} : tensor<M x N x f32>
  %square = epi.mul %centred, %centred {factors = ["m", "n"], broadcast = ["tile", "tile"], kernel = 0} : tensor<M x N x f32>
  %power = epi.reduce %square {kind = "mean", axes = [1], factors = ["m", []], group = {m = 1, n = N, partial = false}, kernel = 0} : tensor<M x 1 x f32>
  %0 = epi.constant {value = 1e-05} : f32
  %safe = epi.add %power, %0 {factors = ["m", []], broadcast = ["column", "scalar"], kernel = 0} : tensor<M x 1 x f32>
  %inverse = epi.rsqrt %safe {factors = ["m", []], broadcast = ["column"], kernel = 0} : tensor<M x 1 x f32>
  %unit = epi.mul %centred, %inverse {factors = ["m", "n"], broadcast = ["tile", "column"], kernel = 0} : tensor<M x N x f32>
  %weighted = epi.mul %unit, %g {factors = ["m", "n"], broadcast = ["tile", "row"], kernel = 0} : tensor<M x N x f32>
  %z = epi.add %weighted, %b {factors = ["m", "n"], broadcast = ["tile", "row"], kernel = 0} : tensor<M x N x f32>
  %y = epi.cast %z {to = bf16, factors = ["m", "n"], broadcast = ["tile"], kernel = 0} : tensor<M x N x bf16>
  epi.return %y
}

// -----
// passes: convert-epi-to-tile
tile.func @layernorm(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %g: tensor<N x bf16>, %b: tensor<N x bf16>) attributes {bounds = {N = 2048}} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    %0 = tile.reduce %acc {kind = "sum", group = [1, N]} : f32
    %1 = tile.size {value = N} : i64
    %mean = epi.div %0, %1 : f32
    %centred = epi.sub %acc, %mean : f32
    %square = epi.mul %centred, %centred : f32
    %2 = tile.reduce %square {kind = "sum", group = [1, N]} : f32
    %power = epi.div %2, %1 : f32
    %3 = epi.constant {value = 1e-05} : f32
    %safe = epi.add %power, %3 : f32
    %inverse = epi.rsqrt %safe : f32
    %unit = epi.mul %centred, %inverse : f32
    %g_1 = tile.load %g {index = ["n"]} : bf16
    %weighted = epi.mul %unit, %g_1 : f32
    %b_1 = tile.load %b {index = ["n"]} : bf16
    %z = epi.add %weighted, %b_1 : f32
    %y = epi.cast %z {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"]}
  }
  tile.return %out
}

// -----
// passes: select-schedule
tile.func @layernorm(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %g: tensor<N x bf16>, %b: tensor<N x bf16>) attributes {bounds = {N = 2048}, target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 64, tile_n = 256, pingpong = true, cluster_m = 1, cluster_n = 8, stages = 4, epilogue_n = 32, input_stages = 2, output_stages = 2, panel = 32, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    %0 = tile.reduce %acc {kind = "sum", group = [1, N]} : f32
    %1 = tile.size {value = N} : i64
    %mean = epi.div %0, %1 : f32
    %centred = epi.sub %acc, %mean : f32
    %square = epi.mul %centred, %centred : f32
    %2 = tile.reduce %square {kind = "sum", group = [1, N]} : f32
    %power = epi.div %2, %1 : f32
    %3 = epi.constant {value = 1e-05} : f32
    %safe = epi.add %power, %3 : f32
    %inverse = epi.rsqrt %safe : f32
    %unit = epi.mul %centred, %inverse : f32
    %g_1 = tile.load %g {index = ["n"], via = "shared"} : bf16
    %weighted = epi.mul %unit, %g_1 : f32
    %b_1 = tile.load %b {index = ["n"], via = "shared"} : bf16
    %z = epi.add %weighted, %b_1 : f32
    %y = epi.cast %z {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"], via = "tma"}
  }
  tile.return %out
}

// -----
// passes: place-reductions
tile.func @layernorm(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %g: tensor<N x bf16>, %b: tensor<N x bf16>) attributes {bounds = {N = 2048}, target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 64, tile_n = 256, pingpong = true, cluster_m = 1, cluster_n = 8, stages = 4, epilogue_n = 32, input_stages = 2, output_stages = 2, panel = 32, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    %0 = tile.reduce %acc {kind = "sum", group = [1, N], level = "cluster"} : f32
    %1 = tile.size {value = N} : i64
    %mean = epi.div %0, %1 : f32
    %centred = epi.sub %acc, %mean : f32
    %square = epi.mul %centred, %centred : f32
    %2 = tile.reduce %square {kind = "sum", group = [1, N], level = "cluster"} : f32
    %power = epi.div %2, %1 : f32
    %3 = epi.constant {value = 1e-05} : f32
    %safe = epi.add %power, %3 : f32
    %inverse = epi.rsqrt %safe : f32
    %unit = epi.mul %centred, %inverse : f32
    %g_1 = tile.load %g {index = ["n"], via = "shared"} : bf16
    %weighted = epi.mul %unit, %g_1 : f32
    %b_1 = tile.load %b {index = ["n"], via = "shared"} : bf16
    %z = epi.add %weighted, %b_1 : f32
    %y = epi.cast %z {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"], via = "tma"}
  }
  tile.return %out
}

// -----
// passes: emit-cutedsl
tile.func @layernorm(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %g: tensor<N x bf16>, %b: tensor<N x bf16>) attributes {bounds = {N = 2048}, target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.launch %g, %b, %x, %w, %out {launch = {threads = 384, cluster = 8, shared_bytes = 201024, work = ceildiv(M, 64), spread = 1, views = [{origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, M]]], box = [64, 8], swizzle = 128, row_step = 1, tf32 = false}, {origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, N]]], box = [64, 256], swizzle = 128, row_step = 1, tf32 = false}, {origin = [0, 0], dims = [[[1, 1, N]], [[0, 1, M]]], box = [32, 16], swizzle = 64, written = true}], limited = [M, N, K, ceildiv(M, 64)], problem = [1, M, N, K], sizes = ["N", "M", "K"]}, source = "from fgc.backends.cutedsl import scalar\nfrom fgc.backends.cutedsl.dsl import wide\nfrom fgc.backends.cutedsl.formats import cast\nfrom fgc.backends.cutedsl.groups import group_of\nfrom fgc.backends.cutedsl.parameters import Signature\nfrom fgc.backends.cutedsl.hopper import HopperGemm\nfrom fgc.backends.schedule import Schedule\n\n\ndef program(t):\n    [N_0_size, M_1_size, K_2_size] = t.parameters.sizes\n    [g_14, b_18] = t.parameters.buffers\n    views = t.parameters.views\n    t.domain({'m': M_1_size, 'n': N_0_size, 'k': K_2_size})\n    t.operand('a', views[0], lambda at: [at['k'], at['m']], 1)\n    t.operand('b', views[1], lambda at: [at['k'], at['n']], 1)\n    acc_1 = t.accumulator(0)\n    v_2 = t.reduce(acc_1, \"sum\", \"f32\", over={'n': 1}, steps={'m': 1}, masked=('n',), cluster=True)\n    v_3 = t.position(lambda at: N_0_size, {})\n    v_4 = t(cast, v_3, \"f32\")\n    mean_5 = t(scalar.div, v_2, v_4)\n    centred_6 = t(scalar.sub, acc_1, mean_5)\n    square_7 = t(scalar.mul, centred_6, centred_6)\n    v_8 = t.reduce(square_7, \"sum\", \"f32\", over={'n': 1}, steps={'m': 1}, masked=('n',), cluster=True)\n    power_9 = t(scalar.div, v_8, v_4)\n    v_10 = t.constant(1e-05, \"f32\")\n    safe_11 = t(scalar.add, power_9, v_10)\n    inverse_12 = t(scalar.rsqrt, safe_11)\n    unit_13 = t(scalar.mul, centred_6, inverse_12)\n    g_15 = t.load(g_14, lambda at: [at['n']], {'n': 1}, staged=True)\n    g_16 = t(cast, g_15, \"f32\")\n    weighted_17 = t(scalar.mul, unit_13, g_16)\n    b_19 = t.load(b_18, lambda at: [at['n']], {'n': 1}, staged=True)\n    b_20 = t(cast, b_19, \"f32\")\n    z_21 = t(scalar.add, weighted_17, b_20)\n    y_22 = t(cast, z_21, \"bf16\")\n    t.store_tile(views[2], \"bf16\", lambda at: [at['n'], at['m']], [y_22])\n\n\nkernel = HopperGemm(\n    program,\n    Signature(views=3, sizes=3, buffers=(('bf16', 1), ('bf16', 1))),\n    schedule=Schedule(tile_m=64, tile_n=256, pingpong=True, cluster_m=1, cluster_n=8, stages=4, epilogue_n=32, input_stages=2, output_stages=2, panel=32, split_k=1, swap=False, order='rows', dynamic=False, mainloop='wgmma'),\n    elements=('bf16', 'bf16'),\n    k_major=(True, True),\n    accumulators=1,\n    covered=('n',),\n    promotes=False,\n    cut=None,\n)\n"}
  tile.return %out
}
