// passes:
epi.func @moe_fp8_bias(%x: tensor<M x K x f8E4M3FN>, %w: tensor<G x N x K x f8E4M3FN>, %ends: tensor<G x i32>, %sx: tensor<M x ceildiv(K, 128) x f32>, %sw: tensor<G x ceildiv(N, 128) x ceildiv(K, 128) x f32>, %b: tensor<G x N x bf16>) attributes {exact = [N/2]} {
  %wt = epi.transpose %w : tensor<G x K x N x f8E4M3FN>
  %swt = epi.transpose %sw : tensor<G x ceildiv(K, 128) x ceildiv(N, 128) x f32>
  %acc = epi.grouped_matmul %x, %wt, %ends, %sx, %swt {block_a = [1, 128], block_b = [128, 128]} : tensor<M x N x f32>
  %expert = epi.group_index %ends : tensor<M x i32>
  %bias = epi.gather %b, %expert : tensor<M x N x bf16>
  %z = epi.add %acc, %bias : tensor<M x N x f32>
  %gate, %up = epi.split %z {axis = 1} : tensor<M x N/2 x f32>, tensor<M x N/2 x f32>
  %act = epi.silu %gate : tensor<M x N/2 x f32>
  %h = epi.mul %act, %up : tensor<M x N/2 x f32>
  %y = epi.cast %h {to = bf16} : tensor<M x N/2 x bf16>
  epi.return %y
}

// -----
// passes: decompose,canonicalize,cse,analyze-broadcast,group-local-reduce,contract-outputs,partition-kernels
epi.func @moe_fp8_bias(%x: tensor<M x K x f8E4M3FN>, %w: tensor<G x N x K x f8E4M3FN>, %ends: tensor<G x i32>, %sx: tensor<M x ceildiv(K, 128) x f32>, %sw: tensor<G x ceildiv(N, 128) x ceildiv(K, 128) x f32>, %b: tensor<G x N x bf16>) attributes {exact = [N/2], kernels = ["gemm"]} {
  %wt = epi.transpose %w : tensor<G x K x N x f8E4M3FN>
  %swt = epi.transpose %sw : tensor<G x ceildiv(K, 128) x ceildiv(N, 128) x f32>
  %acc = epi.grouped_matmul %x, %wt, %ends, %sx, %swt {block_a = [1, 128], block_b = [128, 128], factors = ["m", [["part", 2], "n"]], parts = {matmuls = 1, splits = [{count = 2, run = N/2}]}, kernel = 0} : tensor<M x N x f32>
  %expert = epi.group_index %ends : tensor<M x i32>
  %bias = epi.gather %b, %expert : tensor<M x N x bf16>
  %z = epi.add %acc, %bias {factors = ["m", [["part", 2], "n"]], broadcast = ["tile", "tile"], kernel = 0} : tensor<M x N x f32>
  %gate, %up = epi.split %z {axis = 1, factors = ["m", "n"], kernel = 0} : tensor<M x N/2 x f32>, tensor<M x N/2 x f32>
  %0 = epi.sigmoid %gate {factors = ["m", "n"], broadcast = ["tile"], kernel = 0} : tensor<M x N/2 x f32>
  %act = epi.mul %gate, %0 {factors = ["m", "n"], broadcast = ["tile", "tile"], kernel = 0} : tensor<M x N/2 x f32>
  %h = epi.mul %act, %up {factors = ["m", "n"], broadcast = ["tile", "tile"], kernel = 0} : tensor<M x N/2 x f32>
  %y = epi.cast %h {to = bf16, factors = ["m", "n"], broadcast = ["tile"], kernel = 0} : tensor<M x N/2 x bf16>
  epi.return %y
}

// -----
// passes: convert-epi-to-tile
tile.func @moe_fp8_bias(%x: tensor<M x K x f8E4M3FN>, %w: tensor<G x N x K x f8E4M3FN>, %ends: tensor<G x i32>, %sx: tensor<M x ceildiv(K, 128) x f32>, %sw: tensor<G x ceildiv(N, 128) x ceildiv(K, 128) x f32>, %b: tensor<G x N x bf16>) attributes {exact = [N/2]} {
  %out = tile.buffer : tensor<M x N/2 x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N/2, k = K}} {
    %acc, %acc_1 = tile.matmul %x, %w, %ends, %sx, %sw {a = ["m", "k"], b = ["g", "j", "k"], scale_a = ["sm", "sk"], scale_b = ["g", "sj", "sk"], block_a = [1, 128], block_b = [128, 128], columns = [[["part", 2], "n"]], cut = "m"} : f32, f32
    %0 = tile.index {index = ["m"]} : i64
    %expert = tile.group %ends, %0 : i32
    %1 = epi.cast %expert {to = i64} : i64
    %b_1 = tile.load %b, %1 {index = [[["%0", 1, G]], [[0, 2], "n"]]} : bf16
    %z = epi.add %acc, %b_1 : f32
    %2 = epi.sigmoid %z : f32
    %act = epi.mul %z, %2 : f32
    %b_2 = tile.load %b, %1 {index = [[["%0", 1, G]], [[1, 2], "n"]]} : bf16
    %z_1 = epi.add %acc_1, %b_2 : f32
    %h = epi.mul %act, %z_1 : f32
    %y = epi.cast %h {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"]}
  }
  tile.return %out
}

// -----
// passes: select-schedule
tile.func @moe_fp8_bias(%x: tensor<M x K x f8E4M3FN>, %w: tensor<G x N x K x f8E4M3FN>, %ends: tensor<G x i32>, %sx: tensor<M x ceildiv(K, 128) x f32>, %sw: tensor<G x ceildiv(N, 128) x ceildiv(K, 128) x f32>, %b: tensor<G x N x bf16>) attributes {exact = [N/2], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N/2 x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N/2, k = K}, schedule = {tile_m = 128, tile_n = 256, pingpong = false, cluster_m = 1, cluster_n = 1, stages = 4, epilogue_n = 32, input_stages = 2, output_stages = 2, panel = 16, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc, %acc_1 = tile.matmul %x, %w, %ends, %sx, %sw {a = ["m", "k"], b = ["g", "j", "k"], scale_a = ["sm", "sk"], scale_b = ["g", "sj", "sk"], block_a = [1, 128], block_b = [128, 128], columns = [[["part", 2], "n"]], cut = "m"} : f32, f32
    %0 = tile.index {index = ["m"]} : i64
    %expert = tile.group %ends, %0 : i32
    %1 = epi.cast %expert {to = i64} : i64
    %b_1 = tile.load %b, %1 {index = [[["%0", 1, G]], [[0, 2], "n"]], via = "direct"} : bf16
    %z = epi.add %acc, %b_1 : f32
    %2 = epi.sigmoid %z : f32
    %act = epi.mul %z, %2 : f32
    %b_2 = tile.load %b, %1 {index = [[["%0", 1, G]], [[1, 2], "n"]], via = "direct"} : bf16
    %z_1 = epi.add %acc_1, %b_2 : f32
    %h = epi.mul %act, %z_1 : f32
    %y = epi.cast %h {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"], via = "direct"}
  }
  tile.return %out
}

// -----
// passes: place-reductions
tile.func @moe_fp8_bias(%x: tensor<M x K x f8E4M3FN>, %w: tensor<G x N x K x f8E4M3FN>, %ends: tensor<G x i32>, %sx: tensor<M x ceildiv(K, 128) x f32>, %sw: tensor<G x ceildiv(N, 128) x ceildiv(K, 128) x f32>, %b: tensor<G x N x bf16>) attributes {exact = [N/2], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N/2 x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N/2, k = K}, schedule = {tile_m = 128, tile_n = 256, pingpong = false, cluster_m = 1, cluster_n = 1, stages = 4, epilogue_n = 32, input_stages = 2, output_stages = 2, panel = 16, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc, %acc_1 = tile.matmul %x, %w, %ends, %sx, %sw {a = ["m", "k"], b = ["g", "j", "k"], scale_a = ["sm", "sk"], scale_b = ["g", "sj", "sk"], block_a = [1, 128], block_b = [128, 128], columns = [[["part", 2], "n"]], cut = "m"} : f32, f32
    %0 = tile.index {index = ["m"]} : i64
    %expert = tile.group %ends, %0 : i32
    %1 = epi.cast %expert {to = i64} : i64
    %b_1 = tile.load %b, %1 {index = [[["%0", 1, G]], [[0, 2], "n"]], via = "direct"} : bf16
    %z = epi.add %acc, %b_1 : f32
    %2 = epi.sigmoid %z : f32
    %act = epi.mul %z, %2 : f32
    %b_2 = tile.load %b, %1 {index = [[["%0", 1, G]], [[1, 2], "n"]], via = "direct"} : bf16
    %z_1 = epi.add %acc_1, %b_2 : f32
    %h = epi.mul %act, %z_1 : f32
    %y = epi.cast %h {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"], via = "direct"}
  }
  tile.return %out
}

// -----
// passes: emit-cutedsl
tile.func @moe_fp8_bias(%x: tensor<M x K x f8E4M3FN>, %w: tensor<G x N x K x f8E4M3FN>, %ends: tensor<G x i32>, %sx: tensor<M x ceildiv(K, 128) x f32>, %sw: tensor<G x ceildiv(N, 128) x ceildiv(K, 128) x f32>, %b: tensor<G x N x bf16>) attributes {exact = [N/2], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N/2 x bf16>
  tile.launch %ends, %sx, %sw, %b, %out, %x, %w {launch = {threads = 384, cluster = 1, shared_bytes = 196672, work = ceildiv(M, 128)*ceildiv(N, 256), spread = G, views = [{origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, M]]], box = [128, 128], swizzle = 128, row_step = 1, tf32 = false}, {origin = [0, 0, 0], dims = [[[2, 1, K]], [[1, 1, N/2]], [[1, N/2, 2]], [[0, 1, G]]], box = [128, 128, 1, 1], swizzle = 128, row_step = 1, tf32 = false}], limited = [M, N, K, ceildiv(M, 128)*ceildiv(N, 256)], problem = [1, M, N, K], sizes = ["G", "N", "M", "K"]}, source = "from fgc.backends.cutedsl import scalar\nfrom fgc.backends.cutedsl.dsl import wide\nfrom fgc.backends.cutedsl.formats import cast\nfrom fgc.backends.cutedsl.groups import group_of\nfrom fgc.backends.cutedsl.parameters import Signature\nfrom fgc.backends.cutedsl.hopper import HopperGemm\nfrom fgc.backends.schedule import Schedule\n\n\ndef program(t):\n    [G_0_size, N_1_size, M_2_size, K_3_size] = t.parameters.sizes\n    [ends_1, sx_2, sw_3, b_9, out_20] = t.parameters.buffers\n    views = t.parameters.views\n    t.domain({'m': M_2_size, 'n': (N_1_size // 2), 'k': K_3_size})\n    t.groups(ends_1, G_0_size)\n    t.operand('a', views[0], lambda at: [at['k'], at['m']], 1)\n    t.scale('a', sx_2, lambda at: [at['sm'], at['sk']], 1, 128)\n    t.operand('b', views[1], lambda at: [at['k'], at['n'], 0, at['g']], 1)\n    t.scale('b', sw_3, lambda at: [at['g'], at['sj'], at['sk']], 128, 128, N_1_size, lambda at: at['n'], 1, aligned=False)\n    acc_4 = t.accumulator(0)\n    t.operand('b', views[1], lambda at: [at['k'], at['n'], 1, at['g']], 1)\n    t.scale('b', sw_3, lambda at: [at['g'], at['sj'], at['sk']], 128, 128, N_1_size, lambda at: 1 * (N_1_size // 2) + at['n'], 1, aligned=False)\n    acc_5 = t.accumulator(128)\n    v_6 = t.position(lambda at: at['m'], {'m': 1})\n    expert_7 = t(cast, t.position(lambda at: at['g'], {}), \"i32\")\n    v_8 = t(cast, expert_7, \"i64\")\n    b_10 = t.load(b_9, lambda at, i0: [i0, at['n']], {'n': 1}, v_8, limits={0: G_0_size})\n    b_11 = t(cast, b_10, \"f32\")\n    z_12 = t(scalar.add, acc_4, b_11)\n    v_13 = t(scalar.sigmoid, z_12)\n    act_14 = t(scalar.mul, z_12, v_13)\n    b_15 = t.load(b_9, lambda at, i0: [i0, 1 * (N_1_size // 2) + at['n']], {'n': 1}, v_8, limits={0: G_0_size})\n    b_16 = t(cast, b_15, \"f32\")\n    z_17 = t(scalar.add, acc_5, b_16)\n    h_18 = t(scalar.mul, act_14, z_17)\n    y_19 = t(cast, h_18, \"bf16\")\n    t.store(out_20, lambda at: [at['m'], at['n']], {'m': 1, 'n': 1}, [y_19], wide=True)\n\n\nkernel = HopperGemm(\n    program,\n    Signature(views=2, sizes=4, buffers=(('i32', 1), ('f32', 2), ('f32', 3), ('bf16', 2), ('bf16', 2))),\n    schedule=Schedule(tile_m=128, tile_n=256, pingpong=False, cluster_m=1, cluster_n=1, stages=4, epilogue_n=32, input_stages=2, output_stages=2, panel=16, split_k=1, swap=False, order='rows', dynamic=False, mainloop='wgmma'),\n    elements=('e4m3', 'e4m3'),\n    k_major=(True, True),\n    accumulators=2,\n    covered=(),\n    promotes=True,\n    cut='m',\n)\n"}
  tile.return %out
}
