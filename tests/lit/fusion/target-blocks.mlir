// Only a cooperative tile of 192 x 192 holds these blocks. CUTLASS has none, so on EVT a second kernel reduces them.

// RUN: fgc-opt %s -p convert-epi-to-tile,select-schedule | filecheck %s --check-prefix CUTEDSL
// CUTEDSL:     tile_m = 192, tile_n = 192, pingpong = false
// CUTEDSL:     tile.reduce %acc {kind = "max", group = [192, 192]}
// CUTEDSL-NOT: tile.rows

// RUN: fgc-opt %s -p 'set-target{backend=evt},convert-epi-to-tile,select-schedule,convert-tile-to-evt' -o %t
// RUN: filecheck %s --check-prefix EVT < %t
// EVT:     evt.gemm @kernel0
// EVT-NOT: evt.reduce
// EVT:     evt.rows @kernel1{{.*}} boundary = "epi.reduce on line [[# @LINE + 12]]: a reduction of 192 x 192 elements needs tile_n = 192; the limit is 128 with tile_m = 192"
// EVT:     evt.reduce

// RUN: fgc-opt %s -p 'compile{backend=evt, tile_m=128, tile_n=128, pingpong=true}' | filecheck %s --check-prefix SOURCE
// SOURCE: #include <fgc/gemm.hpp>
// SOURCE: fgc_start_0(
// SOURCE: ReduceRow<ops::max_,
// SOURCE: fgc_start_1(

epi.func @blocks(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M/192 x 192 x N/192 x 192 x f32>
  %r = epi.reduce %g {kind = "max", axes = [1, 3]}
  epi.return %r
}
