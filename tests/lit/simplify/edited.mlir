// The kernel computes what decompose, canonicalize and cse leave, so an edit there changes it.

// RUN: fgc-opt %s -p decompose,canonicalize,cse -o %t
// RUN: sed 's/epi.sigmoid/epi.tanh/; s/value = 6.0/value = 7.0/' %t > %t.edited
// RUN: %join %t %t.edited \
// RUN:   | fgc-opt --split-input-file -p 'convert-epi-to-tile,assign-sweeps,select-schedule{tile_m=128, tile_n=128, pingpong=true, cluster_m=1},place-reductions,emit-cutedsl' \
// RUN:   | filecheck %s --check-prefixes CHECK,EDITED

// The two SiLUs have become one sigmoid, and the scale one constant.
// CHECK:     t(scalar.sigmoid,
// CHECK-NOT: scalar.sigmoid
// CHECK:     t.constant(6.0, "f32")

// Each of those ops is there to edit.
// EDITED-LABEL: // -----
// EDITED-NOT: scalar.sigmoid
// EDITED:     t(scalar.tanh,
// EDITED-NOT: scalar.sigmoid
// EDITED:     t.constant(7.0, "f32")

epi.func @twice(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %a = epi.silu %acc
  %b = epi.silu %acc
  %sum = epi.add %a, %b
  %scale = epi.mul 2.0, 3.0
  %y = epi.mul %sum, %scale
  epi.return %y
}
