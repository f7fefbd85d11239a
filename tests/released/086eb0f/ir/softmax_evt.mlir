// passes:
epi.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt : tensor<M x N x f32>
  %top = epi.reduce %acc {kind = "max", axes = [1]} : tensor<M x 1 x f32>
  %shifted = epi.sub %acc, %top : tensor<M x N x f32>
  %e = epi.exp %shifted : tensor<M x N x f32>
  %total = epi.reduce %e {kind = "sum", axes = [1]} : tensor<M x 1 x f32>
  %p = epi.div %e, %total : tensor<M x N x f32>
  %y = epi.cast %p {to = bf16} : tensor<M x N x bf16>
  epi.return %y
}

// -----
// passes: decompose,canonicalize,cse,analyze-broadcast,group-local-reduce{row_reduce=split}
epi.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}, row_reduce = "split"} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt {factors = ["m", "n"]} : tensor<M x N x f32>
  %top = epi.reduce %acc {kind = "max", axes = [1], factors = ["m", []], group = {m = 1, n = N, partial = true}} : tensor<M x 1 x f32>
  %shifted = epi.sub %acc, %top {factors = ["m", "n"], broadcast = ["tile", "column"]} : tensor<M x N x f32>
  %e = epi.exp %shifted {factors = ["m", "n"], broadcast = ["tile"]} : tensor<M x N x f32>
  %total = epi.reduce %e {kind = "sum", axes = [1], factors = ["m", []]} : tensor<M x 1 x f32>
  %p = epi.div %e, %total {factors = ["m", "n"], broadcast = ["tile", "column"]} : tensor<M x N x f32>
  %y = epi.cast %p {to = bf16, factors = ["m", "n"], broadcast = ["tile"]} : tensor<M x N x bf16>
  epi.return %y
}

// -----
// passes: contract-outputs
epi.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}, row_reduce = "split"} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt {factors = ["m", "n"]} : tensor<M x N x f32>
  %top = epi.reduce %acc {kind = "max", axes = [1], factors = ["m", []], group = {m = 1, n = N, partial = true}} : tensor<M x 1 x f32>
  %shifted = epi.sub %acc, %top {factors = ["m", "n"], broadcast = ["tile", "column"]} : tensor<M x N x f32>
  %e = epi.exp %shifted {factors = ["m", "n"], broadcast = ["tile"]} : tensor<M x N x f32>
  %total = epi.reduce %e {kind = "sum", axes = [1], factors = ["m", []]} : tensor<M x 1 x f32>
  %p = epi.div %e, %total {factors = ["m", "n"], broadcast = ["tile", "column"]} : tensor<M x N x f32>
  %y = epi.cast %p {to = bf16, factors = ["m", "n"], broadcast = ["tile"]} : tensor<M x N x bf16>
  epi.return %y
}

// -----
// passes: partition-kernels
epi.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}, row_reduce = "split", kernels = ["gemm", "rows"]} {
  %wt = epi.transpose %w : tensor<K x N x bf16>
  %acc = epi.matmul %x, %wt {factors = ["m", "n"], kernel = 0, spill = true} : tensor<M x N x f32>
  %top = epi.reduce %acc {kind = "max", axes = [1], factors = ["m", []], group = {m = 1, n = N, partial = true}, kernel = 1, cut = "its groups span several tiles, whose partial results are then combined"} : tensor<M x 1 x f32>
  %shifted = epi.sub %acc, %top {factors = ["m", "n"], broadcast = ["tile", "column"], kernel = 1, cut = "it needs a result that is complete only when the kernel ends"} : tensor<M x N x f32>
  %e = epi.exp %shifted {factors = ["m", "n"], broadcast = ["tile"], kernel = 1} : tensor<M x N x f32>
  %total = epi.reduce %e {kind = "sum", axes = [1], factors = ["m", []], kernel = 1} : tensor<M x 1 x f32>
  %p = epi.div %e, %total {factors = ["m", "n"], broadcast = ["tile", "column"], kernel = 1} : tensor<M x N x f32>
  %y = epi.cast %p {to = bf16, factors = ["m", "n"], broadcast = ["tile"], kernel = 1} : tensor<M x N x bf16>
  epi.return %y
}

// -----
// passes: convert-epi-to-tile
tile.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}} {
  %out = tile.buffer : tensor<M x N x bf16>
  %spill = tile.buffer : tensor<M x 16*ceildiv(N, 16) x f32>
  %partials = tile.buffer : tensor<M x P0 x f32>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, partials = {P0 = ["n", N]}} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    tile.store %spill, %acc {index = ["m", "n"]}
    %0 = tile.reduce %acc {kind = "max", group = [1, N], partial = true} : f32
    tile.store %partials, %0 {index = ["m", [["tn", 1, P0]]]}
  }
  tile.rows @kernel1() attributes {domain = {m = M, n = N, n1 = P0}, cut = "epi.reduce on line 5: its groups span several tiles, whose partial results are then combined"} {
    %acc_1 = tile.load %spill {index = ["m", "n"]} : f32
    %1 = tile.load %partials {index = ["m", "n1"]} : f32
    %top = tile.reduce %1 {kind = "max", over = "n1"} : f32
    %shifted = epi.sub %acc_1, %top : f32
    %e = epi.exp %shifted : f32
    %total = tile.reduce %e {kind = "sum", over = "n"} : f32
    %p = epi.div %e, %total : f32
    %y = epi.cast %p {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"]}
  }
  tile.return %out
}

// -----
// passes: select-schedule{backend=evt}
tile.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}, target = "sm_90a", derived = {P0 = ceildiv(N, 128)}} {
  %out = tile.buffer : tensor<M x N x bf16>
  %spill = tile.buffer : tensor<M x 16*ceildiv(N, 16) x f32>
  %partials = tile.buffer : tensor<M x P0 x f32>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, partials = {P0 = ["n", N]}, schedule = {tile_m = 128, tile_n = 128, pingpong = true, cluster_m = 1, cluster_n = 2, stages = 6, epilogue_n = 32, input_stages = 2, output_stages = 2, panel = 16, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    tile.store %spill, %acc {index = ["m", "n"], via = "tma"}
    %0 = tile.reduce %acc {kind = "max", group = [1, N], partial = true} : f32
    tile.store %partials, %0 {index = ["m", [["tn", 1, P0]]], via = "direct"}
  }
  tile.rows @kernel1() attributes {domain = {m = M, n = N, n1 = P0}, cut = "epi.reduce on line 5: its groups span several tiles, whose partial results are then combined"} {
    %acc_1 = tile.load %spill {index = ["m", "n"]} : f32
    %1 = tile.load %partials {index = ["m", "n1"]} : f32
    %top = tile.reduce %1 {kind = "max", over = "n1"} : f32
    %shifted = epi.sub %acc_1, %top : f32
    %e = epi.exp %shifted : f32
    %total = tile.reduce %e {kind = "sum", over = "n"} : f32
    %p = epi.div %e, %total : f32
    %y = epi.cast %p {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"]}
  }
  tile.return %out
}

// -----
// passes: place-reductions
tile.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}, target = "sm_90a", derived = {P0 = ceildiv(N, 128)}} {
  %out = tile.buffer : tensor<M x N x bf16>
  %spill = tile.buffer : tensor<M x 16*ceildiv(N, 16) x f32>
  %partials = tile.buffer : tensor<M x P0 x f32>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, partials = {P0 = ["n", N]}, schedule = {tile_m = 128, tile_n = 128, pingpong = true, cluster_m = 1, cluster_n = 2, stages = 6, epilogue_n = 32, input_stages = 2, output_stages = 2, panel = 16, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    tile.store %spill, %acc {index = ["m", "n"], via = "tma"}
    %0 = tile.reduce %acc {kind = "max", group = [1, N], partial = true, level = "grid"} : f32
    tile.store %partials, %0 {index = ["m", [["tn", 1, P0]]], via = "direct"}
  }
  tile.rows @kernel1() attributes {domain = {m = M, n = N, n1 = P0}, cut = "epi.reduce on line 5: its groups span several tiles, whose partial results are then combined"} {
    %acc_1 = tile.load %spill {index = ["m", "n"]} : f32
    %1 = tile.load %partials {index = ["m", "n1"]} : f32
    %top = tile.reduce %1 {kind = "max", over = "n1", level = "block"} : f32
    %shifted = epi.sub %acc_1, %top : f32
    %e = epi.exp %shifted : f32
    %total = tile.reduce %e {kind = "sum", over = "n", level = "block"} : f32
    %p = epi.div %e, %total : f32
    %y = epi.cast %p {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"]}
  }
  tile.return %out
}

// -----
// passes: convert-tile-to-evt
tile.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}, target = "sm_90a", derived = {P0 = ceildiv(N, 128)}} {
  %out = tile.buffer : tensor<M x N x bf16>
  %spill = tile.buffer : tensor<M x 16*ceildiv(N, 16) x f32>
  %partials = tile.buffer : tensor<M x P0 x f32>
  evt.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, partials = {P0 = ["n", N]}, schedule = {tile_m = 128, tile_n = 128, pingpong = true, cluster_m = 1, cluster_n = 2, stages = 6, epilogue_n = 32, input_stages = 2, output_stages = 2, panel = 16, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, true]} {
    %acc = evt.accumulator %x, %w {a = ["m", "k"], b = ["j", "k"]} : f32
    evt.store %spill, %acc {index = ["m", "n"], via = "tma"}
    evt.next_pass
    %0 = evt.reduce %acc {kind = "max", group = [1, N], partial = true, level = "grid"} : f32
    evt.store %partials, %0 {index = ["m", [["tn", 1, P0]]], via = "direct"}
  }
  evt.rows @kernel1() attributes {domain = {m = M, n = N, n1 = P0}, cut = "epi.reduce on line 5: its groups span several tiles, whose partial results are then combined"} {
    %acc_1 = evt.load %spill {index = ["m", "n"]} : f32
    %1 = evt.load %partials {index = ["m", "n1"]} : f32
    %top = evt.reduce %1 {kind = "max", over = "n1", level = "block"} : f32
    %shifted = epi.sub %acc_1, %top : f32
    %e = epi.exp %shifted : f32
    %total = evt.reduce %e {kind = "sum", over = "n", level = "block"} : f32
    %p = epi.div %e, %total : f32
    %y = epi.cast %p {to = bf16} : bf16
    evt.store %out, %y {index = ["m", "n"]}
  }
  tile.return %out
}

// -----
// passes: emit-evt
tile.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}, target = "sm_90a", derived = {P0 = ceildiv(N, 128)}} {
  %out = tile.buffer : tensor<M x N x bf16>
  %spill = tile.buffer : tensor<M x 16*ceildiv(N, 16) x f32>
  %partials = tile.buffer : tensor<M x P0 x f32>
  tile.launch %partials, %x, %w, %spill {launch = {threads = 384, cluster = 2, shared_bytes = 0, work = ceildiv(M, 128)*ceildiv(N, 256), spread = 1, views = [{origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, M]]], box = [64, 64], swizzle = 128, row_step = 1, tf32 = false}, {origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, N]]], box = [64, 128], swizzle = 128, row_step = 1, tf32 = false}, {origin = [0, 0], dims = [[[1, 1, N]], [[0, 1, M]]], box = [32, 16], swizzle = 128, written = true}], limited = [M, N, K, ceildiv(M, 128)*ceildiv(N, 256)], problem = [1, M, N, K], sizes = ["P0", "M", "N", "K"]}, source = "#include <fgc/gemm.hpp>\n\nnamespace fgc::kernel0 {\n\nstruct Arguments {\n  View x_1;\n  View w_4;\n  View spill_8;\n  i64 P0_0_size;\n  i64 M_1_size;\n  i64 N_2_size;\n  i64 K_3_size;\n  Tensor<2> partials_12;\n  i64 swizzle;\n  static constexpr int width = 128;\n  static __host__ __device__ Point extent(Arguments const& a) {\n    return {uint32_t(1), uint32_t(a.M_1_size), uint32_t(a.N_2_size), uint32_t(a.K_3_size)};\n  }\n};\n\nstruct where_2 { FGC_FN Index<2> of(Arguments const& a, Point at) { return {{at.k, at.m}}; } };\nusing segment_3 = Segment<&Arguments::x_1, where_2, 128, 1>;\nstruct where_5 { FGC_FN Index<2> of(Arguments const& a, Point at) { return {{at.k, at.n}}; } };\nusing segment_6 = Segment<&Arguments::w_4, where_5, 128, 1>;\nusing acc_7 = Node<0, Accumulator<f32, 0>>;\nstruct where_9 { FGC_FN Index<2> of(Arguments const& a, Point at) { return {{at.n, at.m}}; } };\nusing store_10 = Node<1, StoreTile<f32, &Arguments::spill_8, where_9, 128>, acc_7>;\nusing v_11 = Node<2, Reduce<f32, ops::max_, Group<1>, Group<128, 1, true>, 0>>;\nstruct where_13 { FGC_FN Index<2> of(Arguments const& a, Point at) { return {{at.m, at.tn % a.P0_0_size}}; } };\nusing store_14 = Node<3, Store<f32, &Arguments::partials_12, where_13, 1, 128, 1>, v_11>;\n\nusing pass_15 = Pass<acc_7, store_10, Gather<v_11, acc_7>>;\nusing closing_16 = Closing<Gather<v_11, acc_7>>;\nusing pass_17 = Pass<v_11, store_14>;\nusing Shape = Tile<128, 128, 128, 1>;\nusing Types = Operands<cutlass::bfloat16_t, cutlass::bfloat16_t, false>;\nusing Tree = Graph<Shape, Arguments, void, 4, 0, pass_15, closing_16, pass_17>;\nusing Kernel = Gemm<Tree, Types, true, true, true, 1, 2, segment_3, segment_6>;\n\n}  // namespace fgc::kernel0\n\nextern \"C\" char const* fgc_start_0(void const* parameter, int64_t blocks, int sms, void* stream) {\n  using namespace fgc::kernel0;\n  Arguments const& a = *static_cast<Arguments const*>(parameter);\n  return Kernel::start(a, nullptr, sms, cudaStream_t(stream));\n}\n"}
  tile.launch %spill, %partials, %out {launch = {threads = 256, cluster = 1, shared_bytes = 2048, work = M, spread = 1, views = [], limited = [], sizes = ["N", "P0", "M"]}, source = "#include <fgc/rows.hpp>\n\nnamespace fgc::kernel1 {\n\nstruct Arguments {\n  i64 N_0_size;\n  i64 P0_1_size;\n  i64 M_2_size;\n  Tensor<2> spill_3;\n  Tensor<2> partials_6;\n  Tensor<2> out_17;\n  i64 swizzle;\n  FGC_FN i64 rows(Arguments const& a) { return a.M_2_size; }\n};\n\nstruct where_1 { FGC_FN Index<1> of(Arguments const& a, RowPoint at) { return {{a.N_0_size}}; } };\nstruct where_2 { FGC_FN Index<1> of(Arguments const& a, RowPoint at) { return {{a.P0_1_size}}; } };\nstruct where_4 { FGC_FN Index<2> of(Arguments const& a, RowPoint at) { return {{at.m, at.n}}; } };\nusing acc_5 = Node<0, Load<f32, &Arguments::spill_3, where_4, 1, 1>>;\nstruct where_7 { FGC_FN Index<2> of(Arguments const& a, RowPoint at) { return {{at.m, at.n}}; } };\nusing v_8 = Node<1, Load<f32, &Arguments::partials_6, where_7, 1, 0>>;\nusing loop_9 = Pass<v_8>;\nusing top_10 = Node<2, ReduceRow<ops::max_, where_2, v_8, loop_9>>;\nusing shifted_11 = Node<3, Compute<f32, ops::sub>, acc_5, top_10>;\nusing e_12 = Node<4, Compute<f32, ops::exp>, shifted_11>;\nusing loop_13 = Pass<acc_5, shifted_11, e_12>;\nusing total_14 = Node<5, ReduceRow<ops::add, where_1, e_12, loop_13>>;\nusing p_15 = Node<6, Compute<f32, ops::div>, e_12, total_14>;\nusing y_16 = Node<7, Compute<bf16, ops::cast<bf16>>, p_15>;\nstruct where_18 { FGC_FN Index<2> of(Arguments const& a, RowPoint at) { return {{at.m, at.n}}; } };\nusing store_19 = Node<8, Store<bf16, &Arguments::out_17, where_18, 1, 1, 1>, y_16>;\nusing loop_20 = Along<where_1, acc_5, shifted_11, e_12, p_15, y_16, store_19>;\nusing Steps = Pass<top_10, total_14, loop_20>;\nusing Kernel = Rows<Arguments, 9, 256, false, Steps>;\n\n}  // namespace fgc::kernel1\n\nextern \"C\" char const* fgc_start_1(void const* parameter, int64_t blocks, int sms, void* stream) {\n  using namespace fgc::kernel1;\n  Arguments const& a = *static_cast<Arguments const*>(parameter);\n  return Kernel::start(a, blocks, cudaStream_t(stream));\n}\n"}
  tile.return %out
}
