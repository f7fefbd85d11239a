// What earlier releases printed, with lists and dictionaries for the typed attributes, reads as today's IR.
// RUN: fgc-opt %s --split-input-file --verify-diagnostics | filecheck %s

// The first function compiles with its own schedule.
// RUN: sed '/^.. -----/,$d' %s | fgc-opt -p 'compile{tile_m=128, tile_n=192, pingpong=true}' | filecheck %s --check-prefix SOURCE
// SOURCE: schedule=Schedule(tile_m=128, tile_n=192, {{.*}} stages=5, {{.*}} raster_swizzle=8,
// SOURCE: k_major=(True, False)
// SOURCE: kernel = RowKernel(

// CHECK-LABEL: @row_sums(
// CHECK:      schedule = #tile.schedule<{tile_m = 128, {{.*}} raster_swizzle = 8, {{.*}} raster_order = "rows",
// CHECK-SAME: majors = #tile.majors<{a = "k", b = "n"}>
// CHECK-NEXT: tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
// CHECK:      tile.store %partials, %0 {index = #fgc.index<m, tile(n) mod P0>, via = "direct"}
// CHECK:      tile.rows @kernel1() attributes {domain = {m = M, n = P0}, boundary = "epi.reduce on line 3:
// CHECK:      tile.store %out, %r {index = #fgc.index<m, ()>}
tile.func @row_sums(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {target = "sm_90a", derived = {P0 = ceildiv(N, 192)}} {
  %out = tile.buffer : tensor<M x 1 x f32>
  %partials = tile.buffer : tensor<M x P0 x f32>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, partials = {P0 = ["n", N]}, schedule = {tile_m = 128, tile_n = 192, pingpong = true, cluster_m = 2, cluster_n = 1, stages = 5, epilogue_n = 32, input_stages = 2, output_stages = 2, panel = 8, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, false]} {
    %acc = tile.matmul %x, %w {a = ["m", "k"], b = ["k", "j"]} : f32
    %0 = tile.reduce %acc {kind = "sum", group = [1, N], partial = true, level = "grid"} : f32
    tile.store %partials, %0 {index = ["m", [["tn", 1, P0]]], via = "direct"}
  }
  tile.rows @kernel1() attributes {domain = {m = M, n = P0}, cut = "epi.reduce on line 3: its groups span several tiles, whose partial results are then combined"} {
    %1 = tile.load %partials {index = ["m", "n"]} : f32
    %r = tile.reduce %1 {kind = "sum", over = "n", level = "warp"} : f32
    tile.store %out, %r {index = ["m", []]}
  }
  tile.return %out
}

// -----

// On a matmul, `cut` was the grouped axis.
// CHECK-LABEL: @experts(
// CHECK: tile.matmul {{.*}} columns = #fgc.index<(part mod 2, n)>, grouped_axis = "m"}
// CHECK: tile.load %b, {{.*}} {index = #fgc.index<operand(0) mod G, n>}
tile.func @experts(%x: tensor<M x K x bf16>, %w: tensor<G x K x N x bf16>, %ends: tensor<G x i32>, %b: tensor<G x N/2 x f32>) attributes {exact = [N/2]} {
  %out = tile.buffer : tensor<M x N/2 x f32>
  tile.gemm @kernel0() attributes {domain = {m = M, n = N/2, k = K}} {
    %0, %acc = tile.matmul %x, %w, %ends {a = ["m", "k"], b = ["g", "k", "j"], columns = [[["part", 2], "n"]], cut = "m"} : f32, f32
    %1 = tile.index {index = ["m"]} : i64
    %expert = tile.group %ends, %1 : i32
    %2 = epi.cast %expert {to = i64} : i64
    %b_1 = tile.load %b, %2 {index = [[["%0", 1, G]], "n"]} : f32
    %y = epi.add %acc, %b_1 : f32
    tile.store %out, %y {index = ["m", "n"]}
  }
  tile.return %out
}

// -----

// CHECK-LABEL: @nodes(
// CHECK: evt.next_sweep
// CHECK: evt.store %out, %r {index = #fgc.index<m, n floordiv 32 mod N/32, ()>
tile.func @nodes(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {exact = [N/32], target = "sm_90a"} {
  %out = tile.buffer : tensor<M x N/32 x 1 x f32>
  evt.gemm @kernel0() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, tile_n = 192, pingpong = true, cluster_m = 2, cluster_n = 1, stages = 5, epilogue_n = 32, input_stages = 2, output_stages = 2, panel = 8, split_k = 1, swap = false, order = "rows", dynamic = false, mainloop = "wgmma"}, k_major = [true, false]} {
    %acc = evt.accumulator %x, %w {a = ["m", "k"], b = ["k", "j"]} : f32
    evt.next_pass
    %r = evt.reduce %acc {kind = "sum", group = [1, 32]} : f32
    evt.store %out, %r {index = ["m", [["n", 32, N/32]], []], via = "direct"}
  }
  tile.return %out
}

// -----

// CHECK-LABEL: @printed(
// CHECK: launch = #tile.launch<{threads = 384, {{.*}} views = [#tile.view<{origin = [0, 0], dims =
tile.func @printed(%x: tensor<M x K x bf16>) {
  %out = tile.buffer : tensor<M x K x bf16>
  tile.launch %out, %x {source = "", launch = {threads = 384, cluster = 1, shared_bytes = 0, work = M, spread = 1, limited = [M], sizes = ["M"],
      views = [{origin = [0, 0], dims = [[[1, 1, K]], [[0, 1, M]]], box = [64, 128], swizzle = 128}]}}
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  tile.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{["n", -1, N] is not a factor}}
    %v = tile.load %r {index = ["m", [["n", -1, N]]]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{k_major is another name for majors; give one of them}}
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}, k_major = [true, true], majors = #tile.majors<{a = "k", b = "n"}>} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{#tile.schedule needs the field 'tile_n'}}
  tile.gemm @k() attributes {domain = {m = M, n = N, k = K}, schedule = {tile_m = 128, pingpong = true}} {
    %acc = tile.matmul %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
  }
  tile.return %out
}
