// The passes after analyze-broadcast read its output, so an edit there changes the kernel.

// RUN: fgc-opt %s -p analyze-broadcast -o %t
// RUN: sed 's/kind = "row", index = #fgc.index<d1>/kind = "column", index = #fgc.index<d0>/' %t > %t.edited
// RUN: %join %t %t.edited \
// RUN:   | fgc-opt --split-input-file -p 'group-local-reduce,contract-outputs,partition-kernels,convert-epi-to-tile,assign-sweeps,select-schedule{tile_m=128, tile_n=128, pingpong=true, cluster_m=1},place-reductions,emit-cutedsl' \
// RUN:   | filecheck %s --check-prefixes CHECK,EDITED

// CHECK: t.load(b_{{[0-9]+}}, lambda at: [at['n']], {'n': 1}, staged=True)

// The result is square, so the bias can follow its rows instead.
// EDITED-LABEL: // -----
// EDITED: t.load(b_{{[0-9]+}}, lambda at: [at['m']], {'m': 1})

epi.func @bias(%x: tensor<N x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>) {
  %acc = epi.matmul %x, %w
  %y = epi.add %acc, %b
  epi.return %y
}
