// RUN: fgc-opt %s --split-input-file -p 'convert-epi-to-tile,select-schedule{tile_m=128, tile_n=128, pingpong=true, cluster_m=2, cluster_n=1, stages=3, epilogue_n=32, input_stages=2, output_stages=1, raster_swizzle=4}' | filecheck %s
// RUN: fgc-opt %s --split-input-file -p 'convert-epi-to-tile,select-schedule{layouts=b_transposed, size_class=thin}' | filecheck %s --check-prefix TRANSPOSED

// In the second run, B comes as a transposed view.
// CHECK-LABEL: @pinned(
// CHECK-SAME: target = "sm_90a"
// CHECK: schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true, cluster_m = 2, cluster_n = 1, stages = 3, epilogue_n = 32, input_stages = 2, output_stages = 1, raster_swizzle = 4, split_k = 1, swap = false, raster_order = "rows", dynamic = false, stream_k = false, staged_scales = false, mainloop = "wgmma"}>, majors = #tile.majors<{a = "k", b = "n"}>
// TRANSPOSED-LABEL: @pinned(
// TRANSPOSED: majors = #tile.majors<{a = "k", b = "k"}>
epi.func @pinned(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  epi.return %acc
}

// -----

// CHECK-LABEL: @copy_kinds(
// CHECK: tile.load %row {{.*}} via = "shared"
// CHECK: tile.load %column {{.*}} via = "direct"
// CHECK: tile.load %full {{.*}} via = "tma"
// CHECK: tile.store %out, {{.*}} via = "tma"
epi.func @copy_kinds(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %row: tensor<N x f32>, %column: tensor<M x 1 x f32>, %full: tensor<M x N x bf16>) {
  %acc = epi.matmul %x, %w
  %a = epi.add %acc, %row
  %b = epi.add %a, %column
  %c = epi.add %b, %full
  epi.return %c
}

// -----

// The tile fixes how many partial results a row has.
// CHECK-LABEL: @partials(
// CHECK-SAME: derived = {P0 = ceildiv(N, 128)}
// CHECK: tile.store %partials, {{.*}} via = "direct"
epi.func @partials(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [1]}
  epi.return %r
}

// -----

// wgmma reads 32-bit operands only along K.
// CHECK-LABEL: @tf32(
// CHECK: majors = #tile.majors<{a = "k", b = "k"}>
epi.func @tf32(%x: tensor<M x K x f32>, %w: tensor<K x N x f32>) {
  %acc = epi.matmul %x, %w {precision = "tf32"}
  epi.return %acc
}
