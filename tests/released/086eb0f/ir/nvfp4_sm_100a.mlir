// passes:
epi.func @nvfp4_linear(%x: tensor<M x K x f4E2M1FN>, %w: tensor<N x K x f4E2M1FN>, %sx: tensor<512*ceildiv(K, 64)*ceildiv(M, 128) x f8E4M3FN>, %sw: tensor<512*ceildiv(K, 64)*ceildiv(N, 128) x f8E4M3FN>, %tensor_scale: f32) attributes {exact = [K/2]} {
  %wt = epi.transpose %w : tensor<K x N x f4E2M1FN>
  %acc = epi.scaled_matmul %x, %wt, %sx, %sw {block_a = [1, 16], block_b = [16, 1], scale_layout = "blocked"} : tensor<M x N x f32>
  %scaled = epi.mul %acc, %tensor_scale : tensor<M x N x f32>
  %y = epi.cast %scaled {to = bf16} : tensor<M x N x bf16>
  epi.return %y
}

// -----
// passes: decompose,canonicalize,cse,analyze-broadcast,group-local-reduce,contract-outputs,partition-kernels,convert-epi-to-tile{mainloop=tcgen05}
tile.func @nvfp4_linear(%x: tensor<M x K x f4E2M1FN>, %w: tensor<N x K x f4E2M1FN>, %sx: tensor<512*ceildiv(K, 64)*ceildiv(M, 128) x f8E4M3FN>, %sw: tensor<512*ceildiv(K, 64)*ceildiv(N, 128) x f8E4M3FN>, %tensor_scale: f32) attributes {exact = [K/2]} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}} {
    %acc = tile.matmul %x, %w, %sx, %sw {a = ["m", "k"], b = ["j", "k"], scale_a = [[["sm", 128, ceildiv(M, 128)], ["sk", 4, ceildiv(K, 64)], ["sm", 1, 32], ["sm", 32, 4], ["sk", 1, 4]]], scale_b = [[["sj", 128, ceildiv(N, 128)], ["sk", 4, ceildiv(K, 64)], ["sj", 1, 32], ["sj", 32, 4], ["sk", 1, 4]]], block_a = [1, 16], block_b = [16, 1]} : f32
    %scaled = epi.mul %acc, %tensor_scale : f32
    %y = epi.cast %scaled {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"]}
  }
  tile.return %out
}

// -----
// passes: select-schedule{target=sm_100a,backend=evt}
tile.func @nvfp4_linear(%x: tensor<M x K x f4E2M1FN>, %w: tensor<N x K x f4E2M1FN>, %sx: tensor<512*ceildiv(K, 64)*ceildiv(M, 128) x f8E4M3FN>, %sw: tensor<512*ceildiv(K, 64)*ceildiv(N, 128) x f8E4M3FN>, %tensor_scale: f32) attributes {exact = [K/2], target = "sm_100a"} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 256, tile_n = 256, pingpong = false, cluster_m = 2, cluster_n = 1, stages = 5, epilogue_n = 16, input_stages = 1, output_stages = 1, panel = 8, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "tcgen05"}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w, %sx, %sw {a = ["m", "k"], b = ["j", "k"], scale_a = [[["sm", 128, ceildiv(M, 128)], ["sk", 4, ceildiv(K, 64)], ["sm", 1, 32], ["sm", 32, 4], ["sk", 1, 4]]], scale_b = [[["sj", 128, ceildiv(N, 128)], ["sk", 4, ceildiv(K, 64)], ["sj", 1, 32], ["sj", 32, 4], ["sk", 1, 4]]], block_a = [1, 16], block_b = [16, 1]} : f32
    %scaled = epi.mul %acc, %tensor_scale : f32
    %y = epi.cast %scaled {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"], via = "tma"}
  }
  tile.return %out
}

// -----
// passes: place-reductions
tile.func @nvfp4_linear(%x: tensor<M x K x f4E2M1FN>, %w: tensor<N x K x f4E2M1FN>, %sx: tensor<512*ceildiv(K, 64)*ceildiv(M, 128) x f8E4M3FN>, %sw: tensor<512*ceildiv(K, 64)*ceildiv(N, 128) x f8E4M3FN>, %tensor_scale: f32) attributes {exact = [K/2], target = "sm_100a"} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 256, tile_n = 256, pingpong = false, cluster_m = 2, cluster_n = 1, stages = 5, epilogue_n = 16, input_stages = 1, output_stages = 1, panel = 8, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "tcgen05"}, k_major = [true, true]} {
    %acc = tile.matmul %x, %w, %sx, %sw {a = ["m", "k"], b = ["j", "k"], scale_a = [[["sm", 128, ceildiv(M, 128)], ["sk", 4, ceildiv(K, 64)], ["sm", 1, 32], ["sm", 32, 4], ["sk", 1, 4]]], scale_b = [[["sj", 128, ceildiv(N, 128)], ["sk", 4, ceildiv(K, 64)], ["sj", 1, 32], ["sj", 32, 4], ["sk", 1, 4]]], block_a = [1, 16], block_b = [16, 1]} : f32
    %scaled = epi.mul %acc, %tensor_scale : f32
    %y = epi.cast %scaled {to = bf16} : bf16
    tile.store %out, %y {index = ["m", "n"], via = "tma"}
  }
  tile.return %out
}

// -----
// passes: convert-tile-to-evt
tile.func @nvfp4_linear(%x: tensor<M x K x f4E2M1FN>, %w: tensor<N x K x f4E2M1FN>, %sx: tensor<512*ceildiv(K, 64)*ceildiv(M, 128) x f8E4M3FN>, %sw: tensor<512*ceildiv(K, 64)*ceildiv(N, 128) x f8E4M3FN>, %tensor_scale: f32) attributes {exact = [K/2], target = "sm_100a"} {
  %out = tile.buffer : tensor<M x N x bf16>
  evt.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 256, tile_n = 256, pingpong = false, cluster_m = 2, cluster_n = 1, stages = 5, epilogue_n = 16, input_stages = 1, output_stages = 1, panel = 8, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "tcgen05"}, k_major = [true, true]} {
    %acc = evt.accumulator %x, %w, %sx, %sw {a = ["m", "k"], b = ["j", "k"], scale_a = [[["sm", 128, ceildiv(M, 128)], ["sk", 4, ceildiv(K, 64)], ["sm", 1, 32], ["sm", 32, 4], ["sk", 1, 4]]], scale_b = [[["sj", 128, ceildiv(N, 128)], ["sk", 4, ceildiv(K, 64)], ["sj", 1, 32], ["sj", 32, 4], ["sk", 1, 4]]], block_a = [1, 16], block_b = [16, 1]} : f32
    %0 = evt.scalar %tensor_scale : f32
    %scaled = epi.mul %acc, %0 : f32
    %y = epi.cast %scaled {to = bf16} : bf16
    evt.output %out, %y {index = ["m", "n"], via = "tma"}
  }
  tile.return %out
}

// -----
// passes: emit-evt
tile.func @nvfp4_linear(%x: tensor<M x K x f4E2M1FN>, %w: tensor<N x K x f4E2M1FN>, %sx: tensor<512*ceildiv(K, 64)*ceildiv(M, 128) x f8E4M3FN>, %sw: tensor<512*ceildiv(K, 64)*ceildiv(N, 128) x f8E4M3FN>, %tensor_scale: f32) attributes {exact = [K/2], target = "sm_100a"} {
  %out = tile.buffer : tensor<M x N x bf16>
  tile.launch %tensor_scale, %x, %sx, %w, %sw, %out {launch = {threads = 256, cluster = 2, shared_bytes = 0, work = ceildiv(M, 256)*ceildiv(N, 256), spread = 1, views = [{origin = [0, 0], dims = [[[1, 1, K/2]], [[0, 1, M]]], box = [1, 1], swizzle = 16, written = false}, {origin = [0], dims = [[[0, 512*ceildiv(K, 64), ceildiv(M, 128)], [0, 512, ceildiv(K, 64)], [0, 16, 32], [0, 4, 4], [0, 1, 4]]], box = [1], swizzle = 16, written = false}, {origin = [0, 0], dims = [[[1, 1, K/2]], [[0, 1, N]]], box = [1, 1], swizzle = 16, written = false}, {origin = [0], dims = [[[0, 512*ceildiv(K, 64), ceildiv(N, 128)], [0, 512, ceildiv(K, 64)], [0, 16, 32], [0, 4, 4], [0, 1, 4]]], box = [1], swizzle = 16, written = false}, {origin = [0, 0], dims = [[[1, 1, N]], [[0, 1, M]]], box = [1, 1], swizzle = 16, written = true}], limited = [M, N, K, ceildiv(M, 256)*ceildiv(N, 256)], problem = [1, M, N, K], sizes = ["M", "N", "K"]}, source = "#include <fgc/sm100_gemm.hpp>\n\nnamespace fgc::kernel0 {\n\nstruct Arguments {\n  View x_1;\n  View sx_2;\n  View w_3;\n  View sw_4;\n  View out_12;\n  i64 M_0_size;\n  i64 N_1_size;\n  i64 K_2_size;\n  uint64_t tensor_scale_6;\n  i64 swizzle;\n  static __host__ __device__ Point extent(Arguments const& a) {\n    return {uint32_t(1), uint32_t(a.M_0_size), uint32_t(a.N_1_size), uint32_t(a.K_2_size)};\n  }\n};\n\nusing acc_5 = Node<0, sm100::Product<f32>>;\nusing v_7 = Node<1, Scalar<f32, &Arguments::tensor_scale_6>>;\nusing scaled_8 = Node<2, Compute<f32, ops::mul>, acc_5, v_7>;\nusing y_9 = Node<3, Compute<bf16, ops::cast<bf16>>, scaled_8>;\nusing pass_11 = Pass<scaled_8, y_9>;\nusing y_10 = sm100::Call<4, sm100::Function<y_9, pass_11, acc_5, v_7>>;\nusing store_13 = Node<5, sm100::Result<bf16, &Arguments::out_12>, y_10>;\n\nusing A = sm100::Operand<cutlass::float_e2m1_t, &Arguments::x_1, true, cutlass::float_ue4m3_t,\n    &Arguments::sx_2>;\nusing B = sm100::Operand<cutlass::float_e2m1_t, &Arguments::w_3, true, cutlass::float_ue4m3_t,\n    &Arguments::sw_4>;\nusing Tree = sm100::Graph<Arguments, acc_5, v_7, y_10, store_13>;\nusing Shape = sm100::Tiling<256, 256, 2, 2, 1, 5>;\nusing Kernel = sm100::Gemm<Tree, Shape, A, B>;\n\n}  // namespace fgc::kernel0\n\nextern \"C\" char const* fgc_start_0(void const* parameter, int64_t blocks, int sms, void* stream) {\n  using namespace fgc::kernel0;\n  Arguments const& a = *static_cast<Arguments const*>(parameter);\n  return Kernel::start(a, sms, cudaStream_t(stream));\n}\n"}
  tile.return %out
}
