// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{target=sm_86, tile_m=64, tile_n=128, warps_m=2, warps_n=2, stage_depth=64, stages=3}' | filecheck %s
// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{target=sm_80},emit-cutedsl' | filecheck %s --check-prefix WIDENS
// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{target=sm_89},emit-cutedsl' | filecheck %s --check-prefix NATIVE
// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{layouts=epilogue_unaligned},emit-cutedsl' | filecheck %s --check-prefix ODD
// RUN: not fgc-opt %s -p 'convert-epi-to-tile,select-schedule{mainloop=mma_sync},convert-tile-to-evt,emit-evt' 2>&1 | filecheck %s --check-prefix EVT

// CHECK: target = "sm_86"
// CHECK: tile_m = 64, tile_n = 128, {{.*}} mainloop = "mma_sync", warps_m = 2, warps_n = 2, stage_depth = 64}>
// CHECK: tile.store {{.*}} via = "plain"

// Before sm_89, fp8 becomes bf16, whose accumulator needs no promotion.
// WIDENS: t.operand('a', t.view(x_1, [0, 0], [(1, 1, K_0_size)], [(0, 1, M_1_size)])
// WIDENS: Sm80Gemm(
// WIDENS: elements=('bf16', 'bf16')
// WIDENS: promotes=False
// WIDENS: widens=True
// NATIVE: elements=('e4m3', 'e5m2')
// NATIVE: promotes=True

// Where TMA cannot take the output, it still loads the operands.
// ODD: t.operand('a', views[0]
// ODD: t.store_tile(t.view(
// ODD: Sm90Gemm(
epi.func @f(%x: tensor<M x K x f8E4M3FN>, %w: tensor<K x N x f8E5M2>) {
  %acc = epi.matmul %x, %w
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}

// EVT: error: the evt backend has no mma_sync mainloop; mainloop=mma_sync needs the "cutedsl" backend
