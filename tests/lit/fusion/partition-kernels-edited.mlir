// The passes after partition-kernels read its output, so an edit there changes the kernel.

// RUN: fgc-opt %s -p partition-kernels -o %t
// RUN: sed '/epi.exp/d; s/epi.yield %y/epi.yield %acc/; s/epi.return \(.*\)/%moved = epi.exp \1\nepi.return %moved/' %t > %t.moved
// RUN: sed 's/epi.yield %y .*/%flipped = epi.transpose %y\nepi.yield %flipped {indices = [#fgc.index<n, m>]}/' %t > %t.yield
// RUN: %join %t %t.moved %t.yield \
// RUN:   | fgc-opt --split-input-file -p 'convert-epi-to-tile,assign-sweeps,select-schedule{tile_m=128, tile_n=128, pingpong=true, cluster_m=1},place-reductions,emit-cutedsl' \
// RUN:   | filecheck %s --check-prefixes CHECK,MOVED,YIELD

// CHECK:     scalar.exp
// CHECK:     kernel = Sm90Gemm(
// CHECK-NOT: RowKernel

// An op that moves out of the region gets a kernel of its own. Nothing fuses it again.
// MOVED-LABEL: // -----
// MOVED-NOT: scalar.exp
// MOVED:     kernel = Sm90Gemm(
// MOVED:     scalar.exp
// MOVED:     kernel = RowKernel(

// The yield says which element each point stores.
// YIELD-LABEL: // -----
// YIELD: t.store({{.*}} lambda at: [at['n'], at['m']]

epi.func @exp(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %y = epi.exp %acc
  epi.return %y
}
