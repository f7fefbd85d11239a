// passes:
epi.func @logsumexp(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt : tensor<M x N x f32>
  %total = epi.reduce %acc {kind = "logsumexp", axes = [1]} : tensor<M x 1 x f32>
  %y = epi.reshape %total : tensor<M x f32>
  epi.return %y
}

// -----
// passes: decompose,canonicalize,cse,analyze-broadcast,group-local-reduce,contract-outputs,partition-kernels
epi.func @logsumexp(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {kernels = ["gemm", "rows"]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt {factors = ["m", "n"], kernel = 0} : tensor<M x N x f32>
  %total = epi.reduce %acc {kind = "logsumexp", axes = [1], factors = ["m", []], group = {m = 1, n = N, partial = true}, kernel = 1, cut = "its groups span several tiles, whose partial results are then combined"} : tensor<M x 1 x f32>
  %y = epi.reshape %total {factors = ["m"], kernel = 1} : tensor<M x f32>
  epi.return %y
}

// -----
// passes: convert-epi-to-tile
tile.func @logsumexp(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %out = tile.buffer : tensor<M x f32>
  %partials = tile.buffer : tensor<M x P0 x f32>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, partials = {P0 = ["n", N]}} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    %0 = tile.reduce %acc {kind = "max", group = [1, N], partial = true} : f32
    %1 = epi.abs %0 : f32
    %2 = epi.constant {value = inf} : f32
    %3 = epi.cmp %1, %2 {pred = "lt"} : i1
    %4 = epi.constant {value = 0.0} : f32
    %5 = epi.select %3, %0, %4 : f32
    %6 = epi.sub %acc, %5 : f32
    %7 = epi.exp %6 : f32
    %8 = tile.reduce %7 {kind = "sum", group = [1, N], partial = true} : f32
    %9 = epi.log %8 : f32
    %10 = epi.add %9, %5 : f32
    tile.store %partials, %10 {index = ["m", [["tn", 1, P0]]]}
  }
  tile.rows @kernel1() attributes {domain = {m = M, n = P0}, cut = "epi.reduce on line 5: its groups span several tiles, whose partial results are then combined"} {
    %11 = tile.load %partials {index = ["m", "n"]} : f32
    %12 = tile.reduce %11 {kind = "max", over = "n"} : f32
    %13 = epi.abs %12 : f32
    %14 = epi.constant {value = inf} : f32
    %15 = epi.cmp %13, %14 {pred = "lt"} : i1
    %16 = epi.constant {value = 0.0} : f32
    %17 = epi.select %15, %12, %16 : f32
    %18 = epi.sub %11, %17 : f32
    %19 = epi.exp %18 : f32
    %20 = tile.reduce %19 {kind = "sum", over = "n"} : f32
    %21 = epi.log %20 : f32
    %total = epi.add %21, %17 : f32
    tile.store %out, %total {index = ["m"]}
  }
  tile.return %out
}

// -----
// passes: select-schedule{target=sm_80,size_class=thin,flipped=2}
tile.func @logsumexp(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {target = "sm_80", derived = {P0 = ceildiv(N, 32)}} {
  %out = tile.buffer : tensor<M x f32>
  %partials = tile.buffer : tensor<M x P0 x f32>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, partials = {P0 = ["n", N]}, schedule = {tile_m = 32, tile_n = 32, pingpong = false, cluster_m = 1, cluster_n = 1, stages = 6, epilogue_n = 16, input_stages = 2, output_stages = 1, panel = 64, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "mma_sync", warps_m = 2, warps_n = 2, stage_depth = 128}, k_major = [true, false]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    %0 = tile.reduce %acc {kind = "max", group = [1, N], partial = true} : f32
    %1 = epi.abs %0 : f32
    %2 = epi.constant {value = inf} : f32
    %3 = epi.cmp %1, %2 {pred = "lt"} : i1
    %4 = epi.constant {value = 0.0} : f32
    %5 = epi.select %3, %0, %4 : f32
    %6 = epi.sub %acc, %5 : f32
    %7 = epi.exp %6 : f32
    %8 = tile.reduce %7 {kind = "sum", group = [1, N], partial = true} : f32
    %9 = epi.log %8 : f32
    %10 = epi.add %9, %5 : f32
    tile.store %partials, %10 {index = ["m", [["tn", 1, P0]]], via = "direct"}
  }
  tile.rows @kernel1() attributes {domain = {m = M, n = P0}, cut = "epi.reduce on line 5: its groups span several tiles, whose partial results are then combined"} {
    %11 = tile.load %partials {index = ["m", "n"]} : f32
    %12 = tile.reduce %11 {kind = "max", over = "n"} : f32
    %13 = epi.abs %12 : f32
    %14 = epi.constant {value = inf} : f32
    %15 = epi.cmp %13, %14 {pred = "lt"} : i1
    %16 = epi.constant {value = 0.0} : f32
    %17 = epi.select %15, %12, %16 : f32
    %18 = epi.sub %11, %17 : f32
    %19 = epi.exp %18 : f32
    %20 = tile.reduce %19 {kind = "sum", over = "n"} : f32
    %21 = epi.log %20 : f32
    %total = epi.add %21, %17 : f32
    tile.store %out, %total {index = ["m"]}
  }
  tile.return %out
}

// -----
// passes: place-reductions
tile.func @logsumexp(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {target = "sm_80", derived = {P0 = ceildiv(N, 32)}} {
  %out = tile.buffer : tensor<M x f32>
  %partials = tile.buffer : tensor<M x P0 x f32>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, partials = {P0 = ["n", N]}, schedule = {tile_m = 32, tile_n = 32, pingpong = false, cluster_m = 1, cluster_n = 1, stages = 6, epilogue_n = 16, input_stages = 2, output_stages = 1, panel = 64, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "mma_sync", warps_m = 2, warps_n = 2, stage_depth = 128}, k_major = [true, false]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    %0 = tile.reduce %acc {kind = "max", group = [1, N], partial = true, level = "grid"} : f32
    %1 = epi.abs %0 : f32
    %2 = epi.constant {value = inf} : f32
    %3 = epi.cmp %1, %2 {pred = "lt"} : i1
    %4 = epi.constant {value = 0.0} : f32
    %5 = epi.select %3, %0, %4 : f32
    %6 = epi.sub %acc, %5 : f32
    %7 = epi.exp %6 : f32
    %8 = tile.reduce %7 {kind = "sum", group = [1, N], partial = true, level = "grid"} : f32
    %9 = epi.log %8 : f32
    %10 = epi.add %9, %5 : f32
    tile.store %partials, %10 {index = ["m", [["tn", 1, P0]]], via = "direct"}
  }
  tile.rows @kernel1() attributes {domain = {m = M, n = P0}, cut = "epi.reduce on line 5: its groups span several tiles, whose partial results are then combined"} {
    %11 = tile.load %partials {index = ["m", "n"]} : f32
    %12 = tile.reduce %11 {kind = "max", over = "n", level = "warp"} : f32
    %13 = epi.abs %12 : f32
    %14 = epi.constant {value = inf} : f32
    %15 = epi.cmp %13, %14 {pred = "lt"} : i1
    %16 = epi.constant {value = 0.0} : f32
    %17 = epi.select %15, %12, %16 : f32
    %18 = epi.sub %11, %17 : f32
    %19 = epi.exp %18 : f32
    %20 = tile.reduce %19 {kind = "sum", over = "n", level = "warp"} : f32
    %21 = epi.log %20 : f32
    %total = epi.add %21, %17 : f32
    tile.store %out, %total {index = ["m"]}
  }
  tile.return %out
}

// -----
// passes: emit-cutedsl
tile.func @logsumexp(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {target = "sm_80", derived = {P0 = ceildiv(N, 32)}} {
  %out = tile.buffer : tensor<M x f32>
  %partials = tile.buffer : tensor<M x P0 x f32>
  tile.launch %x, %w, %partials {launch = {threads = 128, cluster = 1, shared_bytes = 49760, work = ceildiv(M, 32)*ceildiv(N, 32), spread = 1, views = [], limited = [M, N, K, ceildiv(M, 32)*ceildiv(N, 32)], problem = [1, M, N, K], sizes = ["K", "M", "N", "P0"]}, source = "from fgc.backends.cutedsl import scalar\nfrom fgc.backends.cutedsl.dsl import wide\nfrom fgc.backends.cutedsl.formats import cast\nfrom fgc.backends.cutedsl.groups import group_of\nfrom fgc.backends.cutedsl.parameters import Signature\nfrom fgc.backends.cutedsl.portable import PortableGemm\nfrom fgc.backends.portable_schedule import PortableSchedule\n\n\ndef program(t):\n    [K_0_size, M_1_size, N_2_size, P0_3_size] = t.parameters.sizes\n    [x_1, w_2, partials_15] = t.parameters.buffers\n    t.domain({'m': M_1_size, 'n': N_2_size, 'k': K_0_size})\n    t.operand('a', t.view(x_1, [0, 0], [(1, 1, K_0_size)], [(0, 1, M_1_size)]), lambda at: [at['k'], at['m']], 1)\n    t.operand('b', t.view(w_2, [0, 0], [(1, 1, K_0_size)], [(0, 1, N_2_size)]), lambda at: [at['k'], at['n']], 1)\n    acc_3 = t.accumulator(0)\n    v_4 = t.reduce(acc_3, \"max\", \"f32\", over={'n': 1}, steps={'m': 1}, masked=('n',))\n    v_5 = t(scalar.abs_, v_4)\n    v_6 = t.constant(float(\"inf\"), \"f32\")\n    v_7 = t(scalar.cmp, v_5, v_6, \"lt\")\n    v_8 = t.constant(0.0, \"f32\")\n    v_9 = t(scalar.select, v_7, v_4, v_8)\n    v_10 = t(scalar.sub, acc_3, v_9)\n    v_11 = t(scalar.exp, v_10)\n    v_12 = t.reduce(v_11, \"sum\", \"f32\", over={'n': 1}, steps={'m': 1}, masked=('n',))\n    v_13 = t(scalar.log, v_12)\n    v_14 = t(scalar.add, v_13, v_9)\n    t.store(partials_15, lambda at: [at['m'], at['tn'] % P0_3_size], {'m': 1, 'n': 32}, [v_14])\n\n\nkernel = PortableGemm(\n    program,\n    Signature(views=0, sizes=4, buffers=(('bf16', 2), ('bf16', 2), ('f32', 2))),\n    schedule=PortableSchedule(tile_m=32, tile_n=32, pingpong=False, cluster_m=1, cluster_n=1, stages=6, epilogue_n=16, input_stages=2, output_stages=1, panel=64, split_k=1, swap=False, order='rows', dynamic=False, mainloop='mma_sync', warps_m=2, warps_n=2, stage_depth=128),\n    elements=('bf16', 'bf16'),\n    k_major=(True, False),\n    accumulators=1,\n    covered=(),\n    promotes=False,\n    cut=None,\n)\n"}
  tile.launch %partials, %out {launch = {threads = 256, cluster = 1, shared_bytes = 2048, work = ceildiv(M, 8), spread = 1, views = [], limited = [], sizes = ["M", "P0"]}, source = "from fgc.backends.cutedsl import scalar\nfrom fgc.backends.cutedsl.dsl import wide\nfrom fgc.backends.cutedsl.formats import cast\nfrom fgc.backends.cutedsl.groups import group_of\nfrom fgc.backends.cutedsl.parameters import Signature\nfrom fgc.backends.cutedsl.rows import RowKernel\n\n\ndef program(t):\n    [M_0_size, P0_1_size] = t.parameters.sizes\n    [partials_1, out_14] = t.parameters.buffers\n    t.domain({'m': M_0_size, 'n': P0_1_size})\n    v_2 = t.load(partials_1, lambda at: [at['m'], at['n']], {'m': 1, 'n': 1})\n    v_3 = t.reduce(v_2, \"max\", \"f32\", over={'n': 1}, steps={'m': 1})\n    v_4 = t(scalar.abs_, v_3)\n    v_5 = t.constant(float(\"inf\"), \"f32\")\n    v_6 = t(scalar.cmp, v_4, v_5, \"lt\")\n    v_7 = t.constant(0.0, \"f32\")\n    v_8 = t(scalar.select, v_6, v_3, v_7)\n    v_9 = t(scalar.sub, v_2, v_8)\n    v_10 = t(scalar.exp, v_9)\n    v_11 = t.reduce(v_10, \"sum\", \"f32\", over={'n': 1}, steps={'m': 1})\n    v_12 = t(scalar.log, v_11)\n    total_13 = t(scalar.add, v_12, v_8)\n    t.store(out_14, lambda at: [at['m']], {'m': 1}, [total_13])\n\n\nkernel = RowKernel(\n    program,\n    Signature(views=0, sizes=2, buffers=(('f32', 2), ('f32', 1))),\n    threads=256,\n    lanes=32,\n    down=False,\n)\n"}
  tile.return %out
}
