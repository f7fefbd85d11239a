// RUN: fgc-opt %s -p fuse-prologues | filecheck %s
// RUN: fgc-opt %s -p 'fuse-prologues,convert-epi-to-tile' \
// RUN:   | sed 's/{value = 3}/{value = 5}/' | fgc-opt -p 'compile{target=sm_80}' \
// RUN:   | filecheck %s --check-prefix=EDITED

// Each half of the columns gets a prologue of its own, and an edit to them reaches the kernel.
// CHECK-LABEL: @gated(
// CHECK: %[[B:.*]] = epi.prologue %wide
// CHECK-NEXT: epi.matmul %x, %[[B]]
// EDITED: def prologue_b_
// EDITED: t.constant(5, "i32")
// EDITED: t.prologue('j',
// EDITED: t.prologue('j',
// EDITED: kernel = Sm80Gemm(
epi.func @gated(%x: tensor<M x K x bf16>, %w: tensor<K x N x i8>) {
  %centred = epi.sub %w, 3
  %wide = epi.cast %centred {to = bf16}
  %acc = epi.matmul %x, %wide
  %gate, %up = epi.split %acc {axis = 1}
  %y = epi.mul %gate, %up
  epi.return %y
}
