// The passes after contract-outputs read its output, so an edit there changes the kernel.

// RUN: fgc-opt %s -p contract-outputs -o %t
// RUN: sed 's/(part mod 2, n)/(n, part mod 2)/' %t > %t.edited
// RUN: %join %t %t.edited \
// RUN:   | fgc-opt --split-input-file -p 'partition-kernels,convert-epi-to-tile,assign-sweeps,select-schedule{tile_m=128, tile_n=128, pingpong=true, cluster_m=1},place-reductions,emit-cutedsl' \
// RUN:   | filecheck %s --check-prefixes CHECK,EDITED

// The halves of B lie side by side in the tile.
// CHECK: t.operand('b', views[1], lambda at: [at['k'], at['n'], 0], 1)
// CHECK: t.accumulator(0)
// CHECK: t.operand('b', views[1], lambda at: [at['k'], at['n'], 1], 1)
// CHECK: t.accumulator(64)

// The even and the odd columns are one load, and each thread picks its parts from its registers.
// EDITED-LABEL: // -----
// EDITED:      t.operand('b', views[1], lambda at: [at['k'], at['n'] * 2], 1)
// EDITED-NEXT: t.accumulator(0, (2, 1, 0))
// EDITED-NEXT: t.accumulator(0, (2, 1, 1))

epi.func @gated(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %p, %q = epi.split %acc {axis = 1}
  %y = epi.mul %p, %q
  epi.return %y
}
