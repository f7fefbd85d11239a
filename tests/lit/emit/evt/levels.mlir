// The EVT printer reads the levels too.

// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{backend=evt, tile_m=128, tile_n=128, pingpong=true},place-reductions' -o %t
// RUN: sed 's/level = "warp"/level = "block"/' %t > %t.edited
// RUN: %join %t %t.edited \
// RUN:   | fgc-opt --split-input-file -p 'convert-tile-to-evt,emit-evt' \
// RUN:   | filecheck %s --check-prefixes CHECK,EDITED

// CHECK: Reduce<f32, ops::add, Group<1>, Group<32, 1, false>, 0>>
// CHECK: using Tree = Graph<Shape, Arguments, void, 3, 0,

// The groups now meet in a table in shared memory, which has 128 x 4 of f32.
// EDITED-LABEL: // -----
// EDITED: Reduce<f32, ops::add, Group<1>, Group<32, 1, false>, 0, true>>
// EDITED: using Tree = Graph<Shape, Arguments, void, 3, 2048,

epi.func @sums(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/32 x 32 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}
