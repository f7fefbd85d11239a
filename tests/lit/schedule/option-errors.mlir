// RUN: not fgc-opt %s -p 'select-schedule{tile_n=100}' 2>&1 | filecheck %s --check-prefix VALUE
// VALUE: error: select-schedule: tile_n must be one of 16, 32, ..., 256, not 100

// RUN: not fgc-opt %s -p 'convert-epi-to-tile,select-schedule{tile_m=256, pingpong=true}' 2>&1 | filecheck %s --check-prefix NONE
// NONE: error: no schedule has tile_m=256, pingpong=true: the accumulator does not fit the registers

// RUN: not fgc-opt %s -p 'convert-epi-to-tile,place-reductions' 2>&1 | filecheck %s --check-prefix ORDER
// ORDER: error: place-reductions needs a schedule; run select-schedule first

epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  epi.return %acc
}
