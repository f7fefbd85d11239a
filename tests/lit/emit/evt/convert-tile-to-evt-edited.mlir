// emit-evt prints the nodes that convert-tile-to-evt leaves, so an edit there changes the kernel.

// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{backend=evt, tile_m=128, tile_n=128, pingpong=true},convert-tile-to-evt' -o %t
// RUN: sed 's/epi.exp/epi.tanh/; s/evt.output/evt.store/' %t > %t.edited
// RUN: %join %t %t.edited \
// RUN:   | fgc-opt --split-input-file -p 'emit-evt' \
// RUN:   | filecheck %s --check-prefixes CHECK,EDITED

// CHECK: Compute<f32, ops::exp>
// CHECK: Node<2, Output,
// CHECK: using Tree = Graph<Shape, Arguments, float,

// Another function, and a node of fgc's own stores the result, so that CUTLASS has no D.
// EDITED-LABEL: // -----
// EDITED: Compute<f32, ops::tanh>
// EDITED: Node<2, StoreTile<f32,
// EDITED: using Tree = Graph<Shape, Arguments, void,

epi.func @activation(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %y = epi.exp %acc
  epi.return %y
}
