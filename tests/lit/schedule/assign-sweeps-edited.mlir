// The passes after assign-sweeps read its output, so an edit there changes the kernel.

// RUN: fgc-opt %s -p convert-epi-to-tile,assign-sweeps -o %t
// RUN: sed '/tile.store/s/sweep = 0/sweep = 1/' %t > %t.edited
// RUN: %join %t %t.edited \
// RUN:   | fgc-opt --split-input-file -p 'assign-sweeps,select-schedule{tile_m=128, tile_n=128, pingpong=true, cluster_m=1},place-reductions,emit-cutedsl' \
// RUN:   | filecheck %s --check-prefixes CHECK,EDITED

// The accumulator is stored in the sweep that feeds the reduction.
// CHECK: t.store_tile({{.*}} [acc_{{[0-9]+}}])
// CHECK: t.store({{.*}} sweep=1)

// Now it waits for the second sweep, and assign-sweeps keeps that.
// EDITED-LABEL: // -----
// EDITED: t.store_tile({{.*}} [acc_{{[0-9]+}}], sweep=1)
// EDITED: t.store({{.*}} sweep=1)

// The EVT backend reads the same sweeps.
// RUN: sed '/tile.store/s/sweep = 0/sweep = 1/' %t | fgc-opt -p 'select-schedule{backend=evt},convert-tile-to-evt' | filecheck %s --check-prefix EVT
// EVT:      evt.accumulator
// EVT-NEXT: evt.next_sweep
// EVT-NEXT: evt.store %out, %acc

epi.func @peaks(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/32 x 32 x f32>
  %r = epi.reduce %g {kind = "max", axes = [2]}
  epi.return %acc, %r
}
