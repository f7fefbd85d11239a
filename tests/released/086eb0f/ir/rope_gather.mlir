// passes:
epi.func @rope_gather(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %cos_table: tensor<P x 1 x 64 x f32>, %sin_table: tensor<P x 1 x 64 x f32>, %positions: tensor<M x i32>) attributes {exact = [N/128]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt : tensor<M x N x f32>
  %cos = epi.gather %cos_table, %positions : tensor<M x 1 x 64 x f32>
  %sin = epi.gather %sin_table, %positions : tensor<M x 1 x 64 x f32>
  %heads = epi.reshape %acc : tensor<M x N/128 x 128 x f32>
  %a, %b = epi.split %heads {axis = 2} : tensor<M x N/128 x 64 x f32>, tensor<M x N/128 x 64 x f32>
  %acos = epi.mul %a, %cos : tensor<M x N/128 x 64 x f32>
  %bsin = epi.mul %b, %sin : tensor<M x N/128 x 64 x f32>
  %low = epi.sub %acos, %bsin : tensor<M x N/128 x 64 x f32>
  %bcos = epi.mul %b, %cos : tensor<M x N/128 x 64 x f32>
  %asin = epi.mul %a, %sin : tensor<M x N/128 x 64 x f32>
  %high = epi.add %bcos, %asin : tensor<M x N/128 x 64 x f32>
  %turned = epi.concat %low, %high {axis = 2} : tensor<M x N/128 x 128 x f32>
  %flat = epi.reshape %turned : tensor<M x N x f32>
  %y = epi.cast %flat {to = bf16} : tensor<M x N x bf16>
  epi.return %y
}

// -----
// passes: decompose,canonicalize,cse,analyze-broadcast,group-local-reduce,contract-outputs,partition-kernels
epi.func @rope_gather(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %cos_table: tensor<P x 1 x 64 x f32>, %sin_table: tensor<P x 1 x 64 x f32>, %positions: tensor<M x i32>) attributes {exact = [N/128], kernels = ["gemm"]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt {factors = ["m", [["n", 64, N/128], ["part", 2], ["n", 1, 64]]], parts = {matmuls = 1, splits = [{count = 2, run = 64}]}, kernel = 0} : tensor<M x N x f32>
  %cos = epi.gather %cos_table, %positions : tensor<M x 1 x 64 x f32>
  %sin = epi.gather %sin_table, %positions : tensor<M x 1 x 64 x f32>
  %heads = epi.reshape %acc {factors = ["m", [["n", 64, N/128]], [["part", 2], ["n", 1, 64]]], kernel = 0} : tensor<M x N/128 x 128 x f32>
  %a, %b = epi.split %heads {axis = 2, factors = ["m", [["n", 64, N/128]], [["n", 1, 64]]], kernel = 0} : tensor<M x N/128 x 64 x f32>, tensor<M x N/128 x 64 x f32>
  %acos = epi.mul %a, %cos {factors = ["m", [["n", 64, N/128]], [["n", 1, 64]]], broadcast = ["tile", "grouped tile"], kernel = 0} : tensor<M x N/128 x 64 x f32>
  %bsin = epi.mul %b, %sin {factors = ["m", [["n", 64, N/128]], [["n", 1, 64]]], broadcast = ["tile", "grouped tile"], kernel = 0} : tensor<M x N/128 x 64 x f32>
  %low = epi.sub %acos, %bsin {factors = ["m", [["n", 64, N/128]], [["n", 1, 64]]], broadcast = ["tile", "tile"], kernel = 0} : tensor<M x N/128 x 64 x f32>
  %bcos = epi.mul %b, %cos {factors = ["m", [["n", 64, N/128]], [["n", 1, 64]]], broadcast = ["tile", "grouped tile"], kernel = 0} : tensor<M x N/128 x 64 x f32>
  %asin = epi.mul %a, %sin {factors = ["m", [["n", 64, N/128]], [["n", 1, 64]]], broadcast = ["tile", "grouped tile"], kernel = 0} : tensor<M x N/128 x 64 x f32>
  %high = epi.add %bcos, %asin {factors = ["m", [["n", 64, N/128]], [["n", 1, 64]]], broadcast = ["tile", "tile"], kernel = 0} : tensor<M x N/128 x 64 x f32>
  %turned = epi.concat %low, %high {axis = 2, factors = ["m", [["n", 64, N/128]], [["part", 2], ["n", 1, 64]]], kernel = 0} : tensor<M x N/128 x 128 x f32>
  %flat = epi.reshape %turned {factors = ["m", [["n", 64, N/128], ["part", 2], ["n", 1, 64]]], kernel = 0} : tensor<M x N x f32>
  %y = epi.cast %flat {to = bf16, factors = ["m", [["n", 64, N/128], ["part", 2], ["n", 1, 64]]], broadcast = ["tile"], kernel = 0} : tensor<M x N x bf16>
  epi.return %y
}

// -----
// passes: convert-epi-to-tile
tile.func @rope_gather(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %cos_table: tensor<P x 1 x 64 x f32>, %sin_table: tensor<P x 1 x 64 x f32>, %positions: tensor<M x i32>) attributes {exact = [N/128]} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N/2, k = K}} {
    %acc, %acc_1 = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"], columns = [[["n", 64, N/128], ["part", 2], ["n", 1, 64]]]} : f32, f32
    %positions_1 = tile.load %positions {index = ["m"]} : i32
    %0 = epi.cast %positions_1 {to = i64} : i64
    %cos_table_1 = tile.load %cos_table, %0 {index = [[["%0", 1, P]], [], [["n", 1, 64]]]} : f32
    %acos = epi.mul %acc, %cos_table_1 : f32
    %sin_table_1 = tile.load %sin_table, %0 {index = [[["%0", 1, P]], [], [["n", 1, 64]]]} : f32
    %bsin = epi.mul %acc_1, %sin_table_1 : f32
    %low = epi.sub %acos, %bsin : f32
    %y = epi.cast %low {to = bf16} : bf16
    tile.store %out, %y {index = ["m", [["n", 64, N/128], [0, 2], ["n", 1, 64]]]}
    %bcos = epi.mul %acc_1, %cos_table_1 : f32
    %asin = epi.mul %acc, %sin_table_1 : f32
    %high = epi.add %bcos, %asin : f32
    %y_1 = epi.cast %high {to = bf16} : bf16
    tile.store %out, %y_1 {index = ["m", [["n", 64, N/128], [1, 2], ["n", 1, 64]]]}
  }
  tile.return %out
}

// -----
// passes: select-schedule
tile.func @rope_gather(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %cos_table: tensor<P x 1 x 64 x f32>, %sin_table: tensor<P x 1 x 64 x f32>, %positions: tensor<M x i32>) attributes {exact = [N/128], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N/2, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true, cluster_m = 1, cluster_n = 2, stages = 6, epilogue_n = 32, input_stages = 2, output_stages = 2, panel = 16, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc, %acc_1 = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"], columns = [[["n", 64, N/128], ["part", 2], ["n", 1, 64]]]} : f32, f32
    %positions_1 = tile.load %positions {index = ["m"], via = "direct"} : i32
    %0 = epi.cast %positions_1 {to = i64} : i64
    %cos_table_1 = tile.load %cos_table, %0 {index = [[["%0", 1, P]], [], [["n", 1, 64]]], via = "direct"} : f32
    %acos = epi.mul %acc, %cos_table_1 : f32
    %sin_table_1 = tile.load %sin_table, %0 {index = [[["%0", 1, P]], [], [["n", 1, 64]]], via = "direct"} : f32
    %bsin = epi.mul %acc_1, %sin_table_1 : f32
    %low = epi.sub %acos, %bsin : f32
    %y = epi.cast %low {to = bf16} : bf16
    tile.store %out, %y {index = ["m", [["n", 64, N/128], [0, 2], ["n", 1, 64]]], via = "tma"}
    %bcos = epi.mul %acc_1, %cos_table_1 : f32
    %asin = epi.mul %acc, %sin_table_1 : f32
    %high = epi.add %bcos, %asin : f32
    %y_1 = epi.cast %high {to = bf16} : bf16
    tile.store %out, %y_1 {index = ["m", [["n", 64, N/128], [1, 2], ["n", 1, 64]]], via = "tma"}
  }
  tile.return %out
}

// -----
// passes: place-reductions
tile.func @rope_gather(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %cos_table: tensor<P x 1 x 64 x f32>, %sin_table: tensor<P x 1 x 64 x f32>, %positions: tensor<M x i32>) attributes {exact = [N/128], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N/2, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true, cluster_m = 1, cluster_n = 2, stages = 6, epilogue_n = 32, input_stages = 2, output_stages = 2, panel = 16, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc, %acc_1 = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"], columns = [[["n", 64, N/128], ["part", 2], ["n", 1, 64]]]} : f32, f32
    %positions_1 = tile.load %positions {index = ["m"], via = "direct"} : i32
    %0 = epi.cast %positions_1 {to = i64} : i64
    %cos_table_1 = tile.load %cos_table, %0 {index = [[["%0", 1, P]], [], [["n", 1, 64]]], via = "direct"} : f32
    %acos = epi.mul %acc, %cos_table_1 : f32
    %sin_table_1 = tile.load %sin_table, %0 {index = [[["%0", 1, P]], [], [["n", 1, 64]]], via = "direct"} : f32
    %bsin = epi.mul %acc_1, %sin_table_1 : f32
    %low = epi.sub %acos, %bsin : f32
    %y = epi.cast %low {to = bf16} : bf16
    tile.store %out, %y {index = ["m", [["n", 64, N/128], [0, 2], ["n", 1, 64]]], via = "tma"}
    %bcos = epi.mul %acc_1, %cos_table_1 : f32
    %asin = epi.mul %acc, %sin_table_1 : f32
    %high = epi.add %bcos, %asin : f32
    %y_1 = epi.cast %high {to = bf16} : bf16
    tile.store %out, %y_1 {index = ["m", [["n", 64, N/128], [1, 2], ["n", 1, 64]]], via = "tma"}
  }
  tile.return %out
}

// -----
// passes: emit-cutedsl
tile.func @rope_gather(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %cos_table: tensor<P x 1 x 64 x f32>, %sin_table: tensor<P x 1 x 64 x f32>, %positions: tensor<M x i32>) attributes {exact = [N/128], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.launch %positions, %cos_table, %sin_table, %x, %w, %out, %out {launch = {threads = 384, cluster = 2, shared_bytes = 229472, work = ceildiv(M, 128)*ceildiv(N, 256), spread = 1, views = [{origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, M]]], box = [64, 64], swizzle = 128, row_step = 1, tf32 = false}, {origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, N]]], box = [64, 128], swizzle = 128, row_step = 1, tf32 = false}, {origin = [0, 0], dims = [[[1, 1, 64]], [[0, 1, M]], [[1, 128, N/128]]], box = [32, 16, 1], swizzle = 64, written = true}, {origin = [0, 64], dims = [[[1, 1, 64]], [[0, 1, M]], [[1, 128, N/128]]], box = [32, 16, 1], swizzle = 64, written = true}], limited = [M, N, K, ceildiv(M, 128)*ceildiv(N, 256)], problem = [1, M, N, K], sizes = ["P", "M", "N", "K"]}, source = "from fgc.backends.cutedsl import scalar\nfrom fgc.backends.cutedsl.dsl import wide\nfrom fgc.backends.cutedsl.formats import cast\nfrom fgc.backends.cutedsl.groups import group_of\nfrom fgc.backends.cutedsl.parameters import Signature\nfrom fgc.backends.cutedsl.hopper import HopperGemm\nfrom fgc.backends.schedule import Schedule\n\n\ndef program(t):\n    [P_0_size, M_1_size, N_2_size, K_3_size] = t.parameters.sizes\n    [positions_3, cos_table_6, sin_table_9] = t.parameters.buffers\n    views = t.parameters.views\n    t.domain({'m': M_1_size, 'n': (N_2_size // 2), 'k': K_3_size})\n    t.operand('a', views[0], lambda at: [at['k'], at['m']], 1)\n    t.operand('b', views[1], lambda at: [at['k'], at['n'] // 64 * 128 + at['n'] % 64], 1)\n    acc_1 = t.accumulator(0, (2, 64, 0))\n    acc_2 = t.accumulator(0, (2, 64, 1))\n    positions_4 = t.load(positions_3, lambda at: [at['m']], {'m': 1})\n    v_5 = t(cast, positions_4, \"i64\")\n    cos_table_7 = t.load(cos_table_6, lambda at, i0: [i0, 0, at['n'] % 64], {'n': 1}, v_5, limits={0: P_0_size})\n    acos_8 = t(scalar.mul, acc_1, cos_table_7)\n    sin_table_10 = t.load(sin_table_9, lambda at, i0: [i0, 0, at['n'] % 64], {'n': 1}, v_5, limits={0: P_0_size})\n    bsin_11 = t(scalar.mul, acc_2, sin_table_10)\n    low_12 = t(scalar.sub, acos_8, bsin_11)\n    y_13 = t(cast, low_12, \"bf16\")\n    t.store_tile(views[2], \"bf16\", lambda at: [at['n'] % 64, at['m'], at['n'] // 64], [y_13])\n    bcos_14 = t(scalar.mul, acc_2, cos_table_7)\n    asin_15 = t(scalar.mul, acc_1, sin_table_10)\n    high_16 = t(scalar.add, bcos_14, asin_15)\n    y_17 = t(cast, high_16, \"bf16\")\n    t.store_tile(views[3], \"bf16\", lambda at: [at['n'] % 64, at['m'], at['n'] // 64], [y_17])\n\n\nkernel = HopperGemm(\n    program,\n    Signature(views=4, sizes=4, buffers=(('i32', 1), ('f32', 3), ('f32', 3))),\n    schedule=Schedule(tile_m=128, tile_n=128, pingpong=True, cluster_m=1, cluster_n=2, stages=6, epilogue_n=32, input_stages=2, output_stages=2, panel=16, split_k=1, swap=False, order='rows', dynamic=False, mainloop='wgmma'),\n    elements=('bf16', 'bf16'),\n    k_major=(True, True),\n    accumulators=2,\n    covered=(),\n    promotes=False,\n    cut=None,\n)\n"}
  tile.return %out
}
