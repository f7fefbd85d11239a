// The passes after place-reductions read its output, so an edit there changes the kernel.

// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{tile_m=128, tile_n=128, pingpong=true, stages=3},place-reductions' -o %t
// RUN: sed 's/level = "warp"/level = "block"/' %t > %t.edited
// RUN: %join %t %t.edited \
// RUN:   | fgc-opt --split-input-file -p 'place-reductions,emit-cutedsl' \
// RUN:   | filecheck %s --check-prefixes CHECK,EDITED

// CHECK: t.reduce({{.*}} level="warp")
// CHECK: kernel = RowKernel(
// CHECK: lanes=32,

// In the GEMM, shared memory replaces shuffles. In the row kernel, a CTA takes each row. The pass keeps both.
// EDITED-LABEL: // -----
// EDITED: t.reduce({{.*}} level="block")
// EDITED: kernel = RowKernel(
// EDITED: lanes=256,

epi.func @two_kernels(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %z: tensor<P x 512 x f32>) {
  %acc = epi.matmul %x, %w
  %g = epi.reshape %acc : tensor<M x N/32 x 32 x f32>
  %r = epi.reduce %g {kind = "sum", axes = [2]}
  %s = epi.reduce %z {kind = "sum", axes = [1]}
  epi.return %r, %s
}
