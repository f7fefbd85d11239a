// How many partial results a row has follows from the tile, also after an edit of the schedule.

// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{tile_m=128, tile_n=128, pingpong=true, stages=4}' -o %t
// RUN: sed 's/tile_n = 128/tile_n = 64/' %t > %t.edited
// RUN: fgc-opt %t.edited -p emit-cutedsl --print-ir-after-all 2>%t.printed >/dev/null
// RUN: %join %t %t.printed | filecheck %s

// CHECK:       derived = {P0 = ceildiv(N, 128)}
// CHECK-LABEL: // -----
// CHECK:       derived = {P0 = ceildiv(N, 64)}

epi.func @row_sums(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %sums = epi.reduce %acc {kind = "sum", axes = [1]}
  epi.return %sums
}
