// The passes after set-target read its output, so an edit there changes the kernel.

// RUN: fgc-opt %s -p set-target -o %t
// RUN: sed 's/"sm_90a"/"sm_80"/' %t > %t.edited
// RUN: %join %t %t.edited \
// RUN:   | fgc-opt --split-input-file -p 'convert-epi-to-tile,select-schedule,emit-cutedsl' \
// RUN:   | filecheck %s --check-prefixes CHECK,EDITED

// CHECK:     level="cluster"
// CHECK:     kernel = Sm90Gemm(
// CHECK-NOT: RowKernel

// Another mainloop, and with no clusters, another partition.
// EDITED-LABEL: // -----
// EDITED: level="grid"
// EDITED: kernel = Sm80Gemm(
// EDITED: kernel = RowKernel(

epi.func @centred(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 1024}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}
