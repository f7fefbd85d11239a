// passes:
epi.func @swiglu_quant(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/256]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt : tensor<M x N x f32>
  %gate, %up = epi.split %acc {axis = 1} : tensor<M x N/2 x f32>, tensor<M x N/2 x f32>
  %act = epi.silu %gate : tensor<M x N/2 x f32>
  %h = epi.mul %act, %up : tensor<M x N/2 x f32>
  %runs = epi.reshape %h : tensor<M x N/256 x 128 x f32>
  %magnitude = epi.abs %runs : tensor<M x N/256 x 128 x f32>
  %peak = epi.reduce %magnitude {kind = "max", axes = [2]} : tensor<M x N/256 x 1 x f32>
  %0 = epi.constant {value = 1e-10} : f32
  %nonzero = epi.max %peak, %0 : tensor<M x N/256 x 1 x f32>
  %1 = epi.constant {value = 448.0} : f32
  %step = epi.div %nonzero, %1 : tensor<M x N/256 x 1 x f32>
  %units = epi.div %runs, %step : tensor<M x N/256 x 128 x f32>
  %rows = epi.reshape %units : tensor<M x N/2 x f32>
  %q = epi.cast %rows {to = f8E4M3FN} : tensor<M x N/2 x f8E4M3FN>
  %scales = epi.reshape %step : tensor<M x N/256 x f32>
  epi.return %q, %scales
}

// -----
// passes: decompose,canonicalize,cse
epi.func @swiglu_quant(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/256]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt : tensor<M x N x f32>
  %gate, %up = epi.split %acc {axis = 1} : tensor<M x N/2 x f32>, tensor<M x N/2 x f32>
  %0 = epi.sigmoid %gate : tensor<M x N/2 x f32>
  %act = epi.mul %gate, %0 : tensor<M x N/2 x f32>
  %h = epi.mul %act, %up : tensor<M x N/2 x f32>
  %runs = epi.reshape %h : tensor<M x N/256 x 128 x f32>
  %magnitude = epi.abs %runs : tensor<M x N/256 x 128 x f32>
  %peak = epi.reduce %magnitude {kind = "max", axes = [2]} : tensor<M x N/256 x 1 x f32>
  %1 = epi.constant {value = 1e-10} : f32
  %nonzero = epi.max %peak, %1 : tensor<M x N/256 x 1 x f32>
  %2 = epi.constant {value = 448.0} : f32
  %step = epi.div %nonzero, %2 : tensor<M x N/256 x 1 x f32>
  %units = epi.div %runs, %step : tensor<M x N/256 x 128 x f32>
  %rows = epi.reshape %units : tensor<M x N/2 x f32>
  %q = epi.cast %rows {to = f8E4M3FN} : tensor<M x N/2 x f8E4M3FN>
  %scales = epi.reshape %step : tensor<M x N/256 x f32>
  epi.return %q, %scales
}

// -----
// passes: analyze-broadcast
epi.func @swiglu_quant(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/256]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt {factors = ["m", [["part", 2], "n"]]} : tensor<M x N x f32>
  %gate, %up = epi.split %acc {axis = 1, factors = ["m", "n"]} : tensor<M x N/2 x f32>, tensor<M x N/2 x f32>
  %0 = epi.sigmoid %gate {factors = ["m", "n"], broadcast = ["tile"]} : tensor<M x N/2 x f32>
  %act = epi.mul %gate, %0 {factors = ["m", "n"], broadcast = ["tile", "tile"]} : tensor<M x N/2 x f32>
  %h = epi.mul %act, %up {factors = ["m", "n"], broadcast = ["tile", "tile"]} : tensor<M x N/2 x f32>
  %runs = epi.reshape %h {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]]} : tensor<M x N/256 x 128 x f32>
  %magnitude = epi.abs %runs {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]], broadcast = ["tile"]} : tensor<M x N/256 x 128 x f32>
  %peak = epi.reduce %magnitude {kind = "max", axes = [2], factors = ["m", [["n", 128, N/256]], []]} : tensor<M x N/256 x 1 x f32>
  %1 = epi.constant {value = 1e-10} : f32
  %nonzero = epi.max %peak, %1 {factors = ["m", [["n", 128, N/256]], []], broadcast = ["grouped tile", "scalar"]} : tensor<M x N/256 x 1 x f32>
  %2 = epi.constant {value = 448.0} : f32
  %step = epi.div %nonzero, %2 {factors = ["m", [["n", 128, N/256]], []], broadcast = ["grouped tile", "scalar"]} : tensor<M x N/256 x 1 x f32>
  %units = epi.div %runs, %step {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]], broadcast = ["tile", "grouped tile"]} : tensor<M x N/256 x 128 x f32>
  %rows = epi.reshape %units {factors = ["m", "n"]} : tensor<M x N/2 x f32>
  %q = epi.cast %rows {to = f8E4M3FN, factors = ["m", "n"], broadcast = ["tile"]} : tensor<M x N/2 x f8E4M3FN>
  %scales = epi.reshape %step {factors = ["m", [["n", 128, N/256]]]} : tensor<M x N/256 x f32>
  epi.return %q, %scales
}

// -----
// passes: group-local-reduce
epi.func @swiglu_quant(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/256]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt {factors = ["m", [["part", 2], "n"]]} : tensor<M x N x f32>
  %gate, %up = epi.split %acc {axis = 1, factors = ["m", "n"]} : tensor<M x N/2 x f32>, tensor<M x N/2 x f32>
  %0 = epi.sigmoid %gate {factors = ["m", "n"], broadcast = ["tile"]} : tensor<M x N/2 x f32>
  %act = epi.mul %gate, %0 {factors = ["m", "n"], broadcast = ["tile", "tile"]} : tensor<M x N/2 x f32>
  %h = epi.mul %act, %up {factors = ["m", "n"], broadcast = ["tile", "tile"]} : tensor<M x N/2 x f32>
  %runs = epi.reshape %h {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]]} : tensor<M x N/256 x 128 x f32>
  %magnitude = epi.abs %runs {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]], broadcast = ["tile"]} : tensor<M x N/256 x 128 x f32>
  %peak = epi.reduce %magnitude {kind = "max", axes = [2], factors = ["m", [["n", 128, N/256]], []], group = {m = 1, n = 128, partial = false}} : tensor<M x N/256 x 1 x f32>
  %1 = epi.constant {value = 1e-10} : f32
  %nonzero = epi.max %peak, %1 {factors = ["m", [["n", 128, N/256]], []], broadcast = ["grouped tile", "scalar"]} : tensor<M x N/256 x 1 x f32>
  %2 = epi.constant {value = 448.0} : f32
  %step = epi.div %nonzero, %2 {factors = ["m", [["n", 128, N/256]], []], broadcast = ["grouped tile", "scalar"]} : tensor<M x N/256 x 1 x f32>
  %units = epi.div %runs, %step {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]], broadcast = ["tile", "grouped tile"]} : tensor<M x N/256 x 128 x f32>
  %rows = epi.reshape %units {factors = ["m", "n"]} : tensor<M x N/2 x f32>
  %q = epi.cast %rows {to = f8E4M3FN, factors = ["m", "n"], broadcast = ["tile"]} : tensor<M x N/2 x f8E4M3FN>
  %scales = epi.reshape %step {factors = ["m", [["n", 128, N/256]]]} : tensor<M x N/256 x f32>
  epi.return %q, %scales
}

// -----
// passes: contract-outputs
epi.func @swiglu_quant(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/256]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt {factors = ["m", [["part", 2], "n"]], parts = {matmuls = 1, splits = [{count = 2, run = N/2}]}} : tensor<M x N x f32>
  %gate, %up = epi.split %acc {axis = 1, factors = ["m", "n"]} : tensor<M x N/2 x f32>, tensor<M x N/2 x f32>
  %0 = epi.sigmoid %gate {factors = ["m", "n"], broadcast = ["tile"]} : tensor<M x N/2 x f32>
  %act = epi.mul %gate, %0 {factors = ["m", "n"], broadcast = ["tile", "tile"]} : tensor<M x N/2 x f32>
  %h = epi.mul %act, %up {factors = ["m", "n"], broadcast = ["tile", "tile"]} : tensor<M x N/2 x f32>
  %runs = epi.reshape %h {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]]} : tensor<M x N/256 x 128 x f32>
  %magnitude = epi.abs %runs {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]], broadcast = ["tile"]} : tensor<M x N/256 x 128 x f32>
  %peak = epi.reduce %magnitude {kind = "max", axes = [2], factors = ["m", [["n", 128, N/256]], []], group = {m = 1, n = 128, partial = false}} : tensor<M x N/256 x 1 x f32>
  %1 = epi.constant {value = 1e-10} : f32
  %nonzero = epi.max %peak, %1 {factors = ["m", [["n", 128, N/256]], []], broadcast = ["grouped tile", "scalar"]} : tensor<M x N/256 x 1 x f32>
  %2 = epi.constant {value = 448.0} : f32
  %step = epi.div %nonzero, %2 {factors = ["m", [["n", 128, N/256]], []], broadcast = ["grouped tile", "scalar"]} : tensor<M x N/256 x 1 x f32>
  %units = epi.div %runs, %step {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]], broadcast = ["tile", "grouped tile"]} : tensor<M x N/256 x 128 x f32>
  %rows = epi.reshape %units {factors = ["m", "n"]} : tensor<M x N/2 x f32>
  %q = epi.cast %rows {to = f8E4M3FN, factors = ["m", "n"], broadcast = ["tile"]} : tensor<M x N/2 x f8E4M3FN>
  %scales = epi.reshape %step {factors = ["m", [["n", 128, N/256]]]} : tensor<M x N/256 x f32>
  epi.return %q, %scales
}

// -----
// passes: partition-kernels
epi.func @swiglu_quant(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/256], kernels = ["gemm"]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt {factors = ["m", [["part", 2], "n"]], parts = {matmuls = 1, splits = [{count = 2, run = N/2}]}, kernel = 0} : tensor<M x N x f32>
  %gate, %up = epi.split %acc {axis = 1, factors = ["m", "n"], kernel = 0} : tensor<M x N/2 x f32>, tensor<M x N/2 x f32>
  %0 = epi.sigmoid %gate {factors = ["m", "n"], broadcast = ["tile"], kernel = 0} : tensor<M x N/2 x f32>
  %act = epi.mul %gate, %0 {factors = ["m", "n"], broadcast = ["tile", "tile"], kernel = 0} : tensor<M x N/2 x f32>
  %h = epi.mul %act, %up {factors = ["m", "n"], broadcast = ["tile", "tile"], kernel = 0} : tensor<M x N/2 x f32>
  %runs = epi.reshape %h {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]], kernel = 0} : tensor<M x N/256 x 128 x f32>
  %magnitude = epi.abs %runs {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]], broadcast = ["tile"], kernel = 0} : tensor<M x N/256 x 128 x f32>
  %peak = epi.reduce %magnitude {kind = "max", axes = [2], factors = ["m", [["n", 128, N/256]], []], group = {m = 1, n = 128, partial = false}, kernel = 0} : tensor<M x N/256 x 1 x f32>
  %1 = epi.constant {value = 1e-10} : f32
  %nonzero = epi.max %peak, %1 {factors = ["m", [["n", 128, N/256]], []], broadcast = ["grouped tile", "scalar"], kernel = 0} : tensor<M x N/256 x 1 x f32>
  %2 = epi.constant {value = 448.0} : f32
  %step = epi.div %nonzero, %2 {factors = ["m", [["n", 128, N/256]], []], broadcast = ["grouped tile", "scalar"], kernel = 0} : tensor<M x N/256 x 1 x f32>
  %units = epi.div %runs, %step {factors = ["m", [["n", 128, N/256]], [["n", 1, 128]]], broadcast = ["tile", "grouped tile"], kernel = 0} : tensor<M x N/256 x 128 x f32>
  %rows = epi.reshape %units {factors = ["m", "n"], kernel = 0} : tensor<M x N/2 x f32>
  %q = epi.cast %rows {to = f8E4M3FN, factors = ["m", "n"], broadcast = ["tile"], kernel = 0} : tensor<M x N/2 x f8E4M3FN>
  %scales = epi.reshape %step {factors = ["m", [["n", 128, N/256]]], kernel = 0} : tensor<M x N/256 x f32>
  epi.return %q, %scales
}

// -----
// passes: convert-epi-to-tile
tile.func @swiglu_quant(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/256]} {
  %out = tile.buffer : tensor<M x N/2 x f8E4M3FN>
  %out_1 = tile.buffer : tensor<M x N/256 x f32>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N/2, k = K}} {
    %acc, %acc_1 = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"], columns = [[["part", 2], "n"]]} : f32, f32
    %0 = epi.sigmoid %acc : f32
    %act = epi.mul %acc, %0 : f32
    %h = epi.mul %act, %acc_1 : f32
    %magnitude = epi.abs %h : f32
    %peak = tile.reduce %magnitude {kind = "max", group = [1, 128]} : f32
    %1 = epi.constant {value = 1e-10} : f32
    %nonzero = epi.max %peak, %1 : f32
    %2 = epi.constant {value = 448.0} : f32
    %step = epi.div %nonzero, %2 : f32
    %units = epi.div %h, %step : f32
    %q = epi.cast %units {to = f8E4M3FN} : f8E4M3FN
    tile.store %out, %q {index = ["m", "n"]}
    tile.store %out_1, %step {index = ["m", [["n", 128, N/256]]]}
  }
  tile.return %out, %out_1
}

// -----
// passes: select-schedule
tile.func @swiglu_quant(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/256], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N/2 x f8E4M3FN>
  %out_1 = tile.buffer : tensor<M x N/256 x f32>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N/2, k = K}, schedule = {tile_m = 64, tile_n = 256, pingpong = true, cluster_m = 2, cluster_n = 1, stages = 5, epilogue_n = 64, input_stages = 2, output_stages = 2, panel = 16, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc, %acc_1 = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"], columns = [[["part", 2], "n"]]} : f32, f32
    %0 = epi.sigmoid %acc : f32
    %act = epi.mul %acc, %0 : f32
    %h = epi.mul %act, %acc_1 : f32
    %magnitude = epi.abs %h : f32
    %peak = tile.reduce %magnitude {kind = "max", group = [1, 128]} : f32
    %1 = epi.constant {value = 1e-10} : f32
    %nonzero = epi.max %peak, %1 : f32
    %2 = epi.constant {value = 448.0} : f32
    %step = epi.div %nonzero, %2 : f32
    %units = epi.div %h, %step : f32
    %q = epi.cast %units {to = f8E4M3FN} : f8E4M3FN
    tile.store %out, %q {index = ["m", "n"], via = "tma"}
    tile.store %out_1, %step {index = ["m", [["n", 128, N/256]]], via = "direct"}
  }
  tile.return %out, %out_1
}

// -----
// passes: place-reductions
tile.func @swiglu_quant(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/256], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N/2 x f8E4M3FN>
  %out_1 = tile.buffer : tensor<M x N/256 x f32>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N/2, k = K}, schedule = {tile_m = 64, tile_n = 256, pingpong = true, cluster_m = 2, cluster_n = 1, stages = 5, epilogue_n = 64, input_stages = 2, output_stages = 2, panel = 16, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc, %acc_1 = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"], columns = [[["part", 2], "n"]]} : f32, f32
    %0 = epi.sigmoid %acc : f32
    %act = epi.mul %acc, %0 : f32
    %h = epi.mul %act, %acc_1 : f32
    %magnitude = epi.abs %h : f32
    %peak = tile.reduce %magnitude {kind = "max", group = [1, 128], level = "warp"} : f32
    %1 = epi.constant {value = 1e-10} : f32
    %nonzero = epi.max %peak, %1 : f32
    %2 = epi.constant {value = 448.0} : f32
    %step = epi.div %nonzero, %2 : f32
    %units = epi.div %h, %step : f32
    %q = epi.cast %units {to = f8E4M3FN} : f8E4M3FN
    tile.store %out, %q {index = ["m", "n"], via = "tma"}
    tile.store %out_1, %step {index = ["m", [["n", 128, N/256]]], via = "direct"}
  }
  tile.return %out, %out_1
}

// -----
// passes: emit-cutedsl
tile.func @swiglu_quant(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {exact = [N/256], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N/2 x f8E4M3FN>
  %out_1 = tile.buffer : tensor<M x N/256 x f32>
  tile.launch %out_1, %x, %w, %out {launch = {threads = 384, cluster = 2, shared_bytes = 221280, work = ceildiv(M, 128)*ceildiv(N, 256), spread = 1, views = [{origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, M]]], box = [64, 64], swizzle = 128, row_step = 1, tf32 = false}, {origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, N/2]], [[0, N/2, 2]]], box = [64, 64, 1], swizzle = 128, row_step = 1, tf32 = false}, {origin = [0, 0], dims = [[[1, 1, N/2]], [[0, 1, M]]], box = [64, 16], swizzle = 64, written = true}], limited = [M, N, K, ceildiv(M, 128)*ceildiv(N, 256)], problem = [1, M, N, K], sizes = ["M", "N", "K"]}, source = "from fgc.backends.cutedsl import scalar\nfrom fgc.backends.cutedsl.dsl import wide\nfrom fgc.backends.cutedsl.formats import cast\nfrom fgc.backends.cutedsl.groups import group_of\nfrom fgc.backends.cutedsl.parameters import Signature\nfrom fgc.backends.cutedsl.hopper import HopperGemm\nfrom fgc.backends.schedule import Schedule\n\n\ndef program(t):\n    [M_0_size, N_1_size, K_2_size] = t.parameters.sizes\n    [out_14] = t.parameters.buffers\n    views = t.parameters.views\n    t.domain({'m': M_0_size, 'n': (N_1_size // 2), 'k': K_2_size})\n    t.operand('a', views[0], lambda at: [at['k'], at['m']], 1)\n    t.operand('b', views[1], lambda at: [at['k'], at['n'], 0], 1)\n    acc_1 = t.accumulator(0)\n    t.operand('b', views[1], lambda at: [at['k'], at['n'], 1], 1)\n    acc_2 = t.accumulator(128)\n    v_3 = t(scalar.sigmoid, acc_1)\n    act_4 = t(scalar.mul, acc_1, v_3)\n    h_5 = t(scalar.mul, act_4, acc_2)\n    magnitude_6 = t(scalar.abs_, h_5)\n    peak_7 = t.reduce(magnitude_6, \"max\", \"f32\", over={'n': 1}, steps={'m': 1, 'n': 128})\n    v_8 = t.constant(1e-10, \"f32\")\n    nonzero_9 = t(scalar.max_, peak_7, v_8)\n    v_10 = t.constant(448.0, \"f32\")\n    step_11 = t(scalar.div, nonzero_9, v_10)\n    units_12 = t(scalar.div, h_5, step_11)\n    q_13 = t(cast, units_12, \"f8E4M3FN\")\n    t.store_tile(views[2], \"f8E4M3FN\", lambda at: [at['n'], at['m']], [q_13])\n    t.store(out_14, lambda at: [at['m'], at['n'] // 128], {'m': 1, 'n': 128}, [step_11])\n\n\nkernel = HopperGemm(\n    program,\n    Signature(views=3, sizes=3, buffers=(('f32', 2),)),\n    schedule=Schedule(tile_m=64, tile_n=256, pingpong=True, cluster_m=2, cluster_n=1, stages=5, epilogue_n=64, input_stages=2, output_stages=2, panel=16, split_k=1, swap=False, order='rows', dynamic=False, mainloop='wgmma'),\n    elements=('bf16', 'bf16'),\n    k_major=(True, True),\n    accumulators=2,\n    covered=(),\n    promotes=False,\n    cut=None,\n)\n"}
  tile.return %out, %out_1
}
