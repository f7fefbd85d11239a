// The passes after select-schedule read its output, so an edit there changes the kernel.

// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{tile_m=128, tile_n=128, pingpong=true, stages=4}' -o %t
// RUN: sed 's/tile_n = 128/tile_n = 64/; s/ stages = 4/ stages = 3/; s/b = "n"/b = "k"/; s/via = "tma"/via = "direct"/' %t > %t.edited
// RUN: %join %t %t.edited \
// RUN:   | fgc-opt --split-input-file -p 'place-reductions,emit-cutedsl' \
// RUN:   | filecheck %s --check-prefixes CHECK,EDITED

// CHECK: t.store_tile(
// CHECK: schedule=Schedule(tile_m=128, tile_n=128, pingpong=True, {{.*}} stages=4,
// CHECK: k_major=(True, False)

// The tile, the pipeline, B's layout and the way that the result leaves.
// EDITED-LABEL: // -----
// EDITED: t.store(
// EDITED: schedule=Schedule(tile_m=128, tile_n=64, pingpong=True, {{.*}} stages=3,
// EDITED: k_major=(True, True)

epi.func @plain(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  epi.return %acc
}
