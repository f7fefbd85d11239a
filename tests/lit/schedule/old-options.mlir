// The names and the packed layouts of earlier releases mean what today's options do.
// In `flipped`, bit 1 says that B is transposed, and bit 32 that TMA cannot take the output.

// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{mainloop=wgmma, panel=4, order=columns, flipped=4294967298}' -o %t
// RUN: filecheck %s < %t
// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{mainloop=wgmma, raster_swizzle=4, raster_order=columns, layouts="b_transposed, epilogue_unaligned"}' | diff %t -

// CHECK:      raster_swizzle = 4, {{.*}} raster_order = "columns",
// CHECK-SAME: majors = #tile.majors<{a = "k", b = "k"}>
// CHECK:      tile.store {{.*}} via = "plain"
epi.func @plain(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  epi.return %acc
}
