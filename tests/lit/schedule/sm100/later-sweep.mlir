// RUN: fgc-opt %s -p 'set-target{target=sm_100a, backend=evt},convert-epi-to-tile,assign-sweeps' \
// RUN:   | sed 's/sweep = 0/sweep = 1/' | not fgc-opt -p select-schedule 2>&1 | filecheck %s

// CHECK: error: CUTLASS's SM100 epilogue has only sweep 0

epi.func @plain(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  epi.return %acc
}
