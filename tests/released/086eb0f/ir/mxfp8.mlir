// passes:
epi.func @mxfp8(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/32]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt : tensor<M x N x f32>
  %runs = epi.reshape %acc : tensor<M x N/32 x 32 x f32>
  %magnitude = epi.abs %runs : tensor<M x N/32 x 32 x f32>
  %peak = epi.reduce %magnitude {kind = "max", axes = [2]} : tensor<M x N/32 x 1 x f32>
  %0 = epi.constant {value = 448.0} : f32
  %ideal = epi.div %peak, %0 : tensor<M x N/32 x 1 x f32>
  %step = epi.cast %ideal {to = f8E8M0FNU, round = "up"} : tensor<M x N/32 x 1 x f8E8M0FNU>
  %units = epi.div %runs, %step : tensor<M x N/32 x 32 x f32>
  %flat = epi.reshape %units : tensor<M x N x f32>
  %q = epi.cast %flat {to = f8E4M3FN} : tensor<M x N x f8E4M3FN>
  %grid = epi.reshape %step : tensor<M x N/32 x f8E8M0FNU>
  %scales = epi.to_blocked %grid : tensor<512*ceildiv(M, 128)*ceildiv(N, 128) x f8E8M0FNU>
  epi.return %q, %scales
}

// -----
// passes: decompose,canonicalize,cse,analyze-broadcast,group-local-reduce,contract-outputs,partition-kernels
epi.func @mxfp8(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/32], kernels = ["gemm"]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt {factors = ["m", "n"], kernel = 0} : tensor<M x N x f32>
  %runs = epi.reshape %acc {factors = ["m", [["n", 32, N/32]], [["n", 1, 32]]], kernel = 0} : tensor<M x N/32 x 32 x f32>
  %magnitude = epi.abs %runs {factors = ["m", [["n", 32, N/32]], [["n", 1, 32]]], broadcast = ["tile"], kernel = 0} : tensor<M x N/32 x 32 x f32>
  %peak = epi.reduce %magnitude {kind = "max", axes = [2], factors = ["m", [["n", 32, N/32]], []], group = {m = 1, n = 32, partial = false}, kernel = 0} : tensor<M x N/32 x 1 x f32>
  %0 = epi.constant {value = 448.0} : f32
  %ideal = epi.div %peak, %0 {factors = ["m", [["n", 32, N/32]], []], broadcast = ["grouped tile", "scalar"], kernel = 0} : tensor<M x N/32 x 1 x f32>
  %step = epi.cast %ideal {to = f8E8M0FNU, round = "up", factors = ["m", [["n", 32, N/32]], []], broadcast = ["grouped tile"], kernel = 0} : tensor<M x N/32 x 1 x f8E8M0FNU>
  %units = epi.div %runs, %step {factors = ["m", [["n", 32, N/32]], [["n", 1, 32]]], broadcast = ["tile", "grouped tile"], kernel = 0} : tensor<M x N/32 x 32 x f32>
  %flat = epi.reshape %units {factors = ["m", "n"], kernel = 0} : tensor<M x N x f32>
  %q = epi.cast %flat {to = f8E4M3FN, factors = ["m", "n"], broadcast = ["tile"], kernel = 0} : tensor<M x N x f8E4M3FN>
  %grid = epi.reshape %step {factors = ["m", [["n", 32, N/32]]], kernel = 0} : tensor<M x N/32 x f8E8M0FNU>
  %scales = epi.to_blocked %grid : tensor<512*ceildiv(M, 128)*ceildiv(N, 128) x f8E8M0FNU>
  epi.return %q, %scales
}

// -----
// passes: convert-epi-to-tile
tile.func @mxfp8(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/32]} {
  %out = tile.buffer : tensor<M x N x f8E4M3FN>
  %out_1 = tile.buffer {written = M*N/32} : tensor<512*ceildiv(M, 128)*ceildiv(N, 128) x f8E8M0FNU>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    %magnitude = epi.abs %acc : f32
    %peak = tile.reduce %magnitude {kind = "max", group = [1, 32]} : f32
    %0 = epi.constant {value = 448.0} : f32
    %ideal = epi.div %peak, %0 : f32
    %step = epi.cast %ideal {to = f8E8M0FNU, round = "up"} : f8E8M0FNU
    %units = epi.div %acc, %step : f32
    %q = epi.cast %units {to = f8E4M3FN} : f8E4M3FN
    tile.store %out, %q {index = ["m", "n"]}
    %1 = tile.index {index = ["m"]} : i64
    %2 = tile.index {index = [[["n", 32, N/32]]]} : i64
    %3 = epi.constant {value = 7} : i32
    %4 = epi.shr %1, %3 : i64
    %5 = tile.size {value = ceildiv(N, 128)} : i64
    %6 = epi.mul %4, %5 : i64
    %7 = epi.constant {value = 2} : i32
    %8 = epi.shr %2, %7 : i64
    %9 = epi.add %6, %8 : i64
    %10 = epi.constant {value = 31} : i32
    %11 = epi.and %1, %10 : i64
    %12 = epi.constant {value = 4} : i32
    %13 = epi.shl %11, %12 : i64
    %14 = epi.constant {value = 5} : i32
    %15 = epi.shr %1, %14 : i64
    %16 = epi.constant {value = 3} : i32
    %17 = epi.and %15, %16 : i64
    %18 = epi.shl %17, %7 : i64
    %19 = epi.add %13, %18 : i64
    %20 = epi.constant {value = 9} : i32
    %21 = epi.shl %9, %20 : i64
    %22 = epi.add %21, %19 : i64
    %23 = epi.and %2, %16 : i64
    %24 = epi.add %22, %23 : i64
    tile.store %out_1, %step, %24 {index = [[["%0", 1, 512*ceildiv(M, 128)*ceildiv(N, 128)]]], computed = 1, per = ["m", [["n", 32, N/32]]]}
  }
  tile.return %out, %out_1
}

// -----
// passes: select-schedule
tile.func @mxfp8(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/32], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N x f8E4M3FN>
  %out_1 = tile.buffer {written = M*N/32} : tensor<512*ceildiv(M, 128)*ceildiv(N, 128) x f8E8M0FNU>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true, cluster_m = 1, cluster_n = 2, stages = 6, epilogue_n = 64, input_stages = 2, output_stages = 2, panel = 16, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    %magnitude = epi.abs %acc : f32
    %peak = tile.reduce %magnitude {kind = "max", group = [1, 32]} : f32
    %0 = epi.constant {value = 448.0} : f32
    %ideal = epi.div %peak, %0 : f32
    %step = epi.cast %ideal {to = f8E8M0FNU, round = "up"} : f8E8M0FNU
    %units = epi.div %acc, %step : f32
    %q = epi.cast %units {to = f8E4M3FN} : f8E4M3FN
    tile.store %out, %q {index = ["m", "n"], via = "tma"}
    %1 = tile.index {index = ["m"]} : i64
    %2 = tile.index {index = [[["n", 32, N/32]]]} : i64
    %3 = epi.constant {value = 7} : i32
    %4 = epi.shr %1, %3 : i64
    %5 = tile.size {value = ceildiv(N, 128)} : i64
    %6 = epi.mul %4, %5 : i64
    %7 = epi.constant {value = 2} : i32
    %8 = epi.shr %2, %7 : i64
    %9 = epi.add %6, %8 : i64
    %10 = epi.constant {value = 31} : i32
    %11 = epi.and %1, %10 : i64
    %12 = epi.constant {value = 4} : i32
    %13 = epi.shl %11, %12 : i64
    %14 = epi.constant {value = 5} : i32
    %15 = epi.shr %1, %14 : i64
    %16 = epi.constant {value = 3} : i32
    %17 = epi.and %15, %16 : i64
    %18 = epi.shl %17, %7 : i64
    %19 = epi.add %13, %18 : i64
    %20 = epi.constant {value = 9} : i32
    %21 = epi.shl %9, %20 : i64
    %22 = epi.add %21, %19 : i64
    %23 = epi.and %2, %16 : i64
    %24 = epi.add %22, %23 : i64
    tile.store %out_1, %step, %24 {index = [[["%0", 1, 512*ceildiv(M, 128)*ceildiv(N, 128)]]], computed = 1, per = ["m", [["n", 32, N/32]]], via = "direct"}
  }
  tile.return %out, %out_1
}

// -----
// passes: place-reductions
tile.func @mxfp8(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/32], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N x f8E4M3FN>
  %out_1 = tile.buffer {written = M*N/32} : tensor<512*ceildiv(M, 128)*ceildiv(N, 128) x f8E8M0FNU>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, tile_n = 128, pingpong = true, cluster_m = 1, cluster_n = 2, stages = 6, epilogue_n = 64, input_stages = 2, output_stages = 2, panel = 16, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    %magnitude = epi.abs %acc : f32
    %peak = tile.reduce %magnitude {kind = "max", group = [1, 32], level = "warp"} : f32
    %0 = epi.constant {value = 448.0} : f32
    %ideal = epi.div %peak, %0 : f32
    %step = epi.cast %ideal {to = f8E8M0FNU, round = "up"} : f8E8M0FNU
    %units = epi.div %acc, %step : f32
    %q = epi.cast %units {to = f8E4M3FN} : f8E4M3FN
    tile.store %out, %q {index = ["m", "n"], via = "tma"}
    %1 = tile.index {index = ["m"]} : i64
    %2 = tile.index {index = [[["n", 32, N/32]]]} : i64
    %3 = epi.constant {value = 7} : i32
    %4 = epi.shr %1, %3 : i64
    %5 = tile.size {value = ceildiv(N, 128)} : i64
    %6 = epi.mul %4, %5 : i64
    %7 = epi.constant {value = 2} : i32
    %8 = epi.shr %2, %7 : i64
    %9 = epi.add %6, %8 : i64
    %10 = epi.constant {value = 31} : i32
    %11 = epi.and %1, %10 : i64
    %12 = epi.constant {value = 4} : i32
    %13 = epi.shl %11, %12 : i64
    %14 = epi.constant {value = 5} : i32
    %15 = epi.shr %1, %14 : i64
    %16 = epi.constant {value = 3} : i32
    %17 = epi.and %15, %16 : i64
    %18 = epi.shl %17, %7 : i64
    %19 = epi.add %13, %18 : i64
    %20 = epi.constant {value = 9} : i32
    %21 = epi.shl %9, %20 : i64
    %22 = epi.add %21, %19 : i64
    %23 = epi.and %2, %16 : i64
    %24 = epi.add %22, %23 : i64
    tile.store %out_1, %step, %24 {index = [[["%0", 1, 512*ceildiv(M, 128)*ceildiv(N, 128)]]], computed = 1, per = ["m", [["n", 32, N/32]]], via = "direct"}
  }
  tile.return %out, %out_1
}

// -----
// passes: emit-cutedsl
tile.func @mxfp8(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/32], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N x f8E4M3FN>
  %out_1 = tile.buffer {written = M*N/32} : tensor<512*ceildiv(M, 128)*ceildiv(N, 128) x f8E8M0FNU>
  tile.launch %out_1, %x, %w, %out {launch = {threads = 384, cluster = 2, shared_bytes = 213088, work = ceildiv(M, 128)*ceildiv(N, 256), spread = 1, views = [{origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, M]]], box = [64, 64], swizzle = 128, row_step = 1, tf32 = false}, {origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, N]]], box = [64, 128], swizzle = 128, row_step = 1, tf32 = false}, {origin = [0, 0], dims = [[[1, 1, N]], [[0, 1, M]]], box = [64, 16], swizzle = 64, written = true}], limited = [M, N, K, ceildiv(M, 128)*ceildiv(N, 256)], problem = [1, M, N, K], sizes = ["N", "M", "K"]}, source = "from fgc.backends.cutedsl import scalar\nfrom fgc.backends.cutedsl.dsl import wide\nfrom fgc.backends.cutedsl.formats import cast\nfrom fgc.backends.cutedsl.groups import group_of\nfrom fgc.backends.cutedsl.parameters import Signature\nfrom fgc.backends.cutedsl.hopper import HopperGemm\nfrom fgc.backends.schedule import Schedule\n\n\ndef program(t):\n    [N_0_size, M_1_size, K_2_size] = t.parameters.sizes\n    [out_41] = t.parameters.buffers\n    views = t.parameters.views\n    t.domain({'m': M_1_size, 'n': N_0_size, 'k': K_2_size})\n    t.operand('a', views[0], lambda at: [at['k'], at['m']], 1)\n    t.operand('b', views[1], lambda at: [at['k'], at['n']], 1)\n    acc_1 = t.accumulator(0)\n    magnitude_2 = t(scalar.abs_, acc_1)\n    peak_3 = t.reduce(magnitude_2, \"max\", \"f32\", over={'n': 1}, steps={'m': 1, 'n': 32})\n    v_4 = t.constant(448.0, \"f32\")\n    ideal_5 = t(scalar.div, peak_3, v_4)\n    step_6 = t(cast, ideal_5, \"f8E8M0FNU\", \"up\")\n    step_7 = t(cast, step_6, \"f32\")\n    units_8 = t(scalar.div, acc_1, step_7)\n    q_9 = t(cast, units_8, \"f8E4M3FN\")\n    t.store_tile(views[2], \"f8E4M3FN\", lambda at: [at['n'], at['m']], [q_9])\n    v_10 = t.position(lambda at: at['m'], {'m': 1})\n    v_11 = t.position(lambda at: at['n'] // 32, {'n': 32})\n    v_12 = t.constant(7, \"i32\")\n    v_13 = t(cast, v_12, \"i64\")\n    v_14 = t(scalar.shr, v_10, v_13)\n    v_15 = t.position(lambda at: ((N_0_size + 127) // 128), {})\n    v_16 = t(scalar.mul, v_14, v_15)\n    v_17 = t.constant(2, \"i32\")\n    v_18 = t(cast, v_17, \"i64\")\n    v_19 = t(scalar.shr, v_11, v_18)\n    v_20 = t(scalar.add, v_16, v_19)\n    v_21 = t.constant(31, \"i32\")\n    v_22 = t(cast, v_21, \"i64\")\n    v_23 = t(scalar.and_, v_10, v_22)\n    v_24 = t.constant(4, \"i32\")\n    v_25 = t(cast, v_24, \"i64\")\n    v_26 = t(scalar.shl, v_23, v_25)\n    v_27 = t.constant(5, \"i32\")\n    v_28 = t(cast, v_27, \"i64\")\n    v_29 = t(scalar.shr, v_10, v_28)\n    v_30 = t.constant(3, \"i32\")\n    v_31 = t(cast, v_30, \"i64\")\n    v_32 = t(scalar.and_, v_29, v_31)\n    v_33 = t(scalar.shl, v_32, v_18)\n    v_34 = t(scalar.add, v_26, v_33)\n    v_35 = t.constant(9, \"i32\")\n    v_36 = t(cast, v_35, \"i64\")\n    v_37 = t(scalar.shl, v_20, v_36)\n    v_38 = t(scalar.add, v_37, v_34)\n    v_39 = t(scalar.and_, v_11, v_31)\n    v_40 = t(scalar.add, v_38, v_39)\n    t.store(out_41, lambda at, i0: [i0], {'m': 1, 'n': 32}, [step_6], v_40)\n\n\nkernel = HopperGemm(\n    program,\n    Signature(views=3, sizes=3, buffers=(('f8E8M0FNU', 1),)),\n    schedule=Schedule(tile_m=128, tile_n=128, pingpong=True, cluster_m=1, cluster_n=2, stages=6, epilogue_n=64, input_stages=2, output_stages=2, panel=16, split_k=1, swap=False, order='rows', dynamic=False, mainloop='wgmma'),\n    elements=('bf16', 'bf16'),\n    k_major=(True, True),\n    accumulators=1,\n    covered=(),\n    promotes=False,\n    cut=None,\n)\n"}
  tile.return %out, %out_1
}
