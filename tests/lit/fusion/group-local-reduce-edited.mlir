// The passes after group-local-reduce read its output, so an edit there changes the kernel.

// RUN: fgc-opt %s -p group-local-reduce -o %t
// RUN: sed 's/group = .1, 32.} : .*/group = [32, 1]}/' %t > %t.group
// RUN: %join %t %t.group %s \
// RUN:   | fgc-opt --split-input-file -p 'contract-outputs,partition-kernels,convert-epi-to-tile,assign-sweeps,select-schedule{tile_m=128, tile_n=128, pingpong=true, cluster_m=1},place-reductions,emit-cutedsl' \
// RUN:   | filecheck %s --check-prefixes CHECK,GROUP,SKIPPED

// CHECK:     t.reduce({{.*}} "sum", "f32", over={'n': 1}, steps={'m': 1, 'n': 32}, level="warp")
// CHECK-NOT: RowKernel

// Another group. The type goes, since it is inferred.
// GROUP-LABEL: // -----
// GROUP:     t.reduce({{.*}} "sum", "f32", over={'m': 1}, steps={'m': 32, 'n': 1}, level="block")
// GROUP-NOT: RowKernel

// A reduction that the pass has not rewritten runs in a row kernel.
// SKIPPED-LABEL: // -----
// SKIPPED-NOT: t.reduce(
// SKIPPED:     kernel = Sm90Gemm(
// SKIPPED:     t.reduce(
// SKIPPED:     kernel = RowKernel(

epi.func @sums(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {exact = [M/32]} {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/32 x 32 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  epi.return %r
}
