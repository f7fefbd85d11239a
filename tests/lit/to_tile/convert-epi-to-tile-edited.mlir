// The passes after convert-epi-to-tile read its output, so an edit there changes the kernel.

// RUN: fgc-opt %s -p convert-epi-to-tile -o %t
// RUN: sed 's/#fgc.index<n>/#fgc.index<n mod 64>/; s/epi.add/epi.mul/' %t > %t.edited
// RUN: %join %t %t.edited \
// RUN:   | fgc-opt --split-input-file -p 'assign-sweeps,select-schedule{tile_m=128, tile_n=128, pingpong=true, cluster_m=1},place-reductions,emit-cutedsl' \
// RUN:   | filecheck %s --check-prefixes CHECK,EDITED

// CHECK: [[BIAS:b_[0-9]+]] = t.load({{.*}} lambda at: [at['n']]
// CHECK: t(scalar.add, {{.*}}, [[BIAS]])

// The bias now repeats every 64 columns, and is a factor.
// EDITED-LABEL: // -----
// EDITED: [[BIAS:b_[0-9]+]] = t.load({{.*}} lambda at: [at['n'] % 64]
// EDITED: t(scalar.mul, {{.*}}, [[BIAS]])

epi.func @bias(%x: tensor<M x K x bf16>, %w: tensor<K x 1024 x bf16>, %b: tensor<1024 x f32>) {
  %acc = epi.matmul %x, %w
  %y = epi.add %acc, %b
  epi.return %y
}
