// RUN: fgc-opt %s -p convert-epi-to-tile | filecheck %s

// Blocked scales are read in place: the layout is five factors of the blocks' numbers.
// CHECK-LABEL: @blocked
// CHECK-NOT:   tile.rows
// CHECK:       tile.matmul %x, %w, %sx, %sw
// CHECK-SAME:  scale_a = #fgc.index<(sm floordiv 128 mod 2, sk floordiv 4, sm mod 32, sm floordiv 32 mod 4, sk mod 4)>
// CHECK-SAME:  scale_b = #fgc.index<(sj floordiv 128 mod 3, sk floordiv 4, sj mod 32, sj floordiv 32 mod 4, sk mod 4)>
epi.func @blocked(%x: tensor<200 x 128 x f4E2M1FN>, %w: tensor<300 x 128 x f4E2M1FN>,
                  %sx: tensor<2048 x f8E4M3FN>, %sw: tensor<3072 x f8E4M3FN>) {
  %wt = epi.transpose %w
  %y = epi.scaled_matmul %x, %wt, %sx, %sw {block_a = [1, 16], block_b = [16, 1], scale_layout = "blocked"}
  epi.return %y
}

// Rows of a temporary are a multiple of 16 bytes.
// CHECK-LABEL: @temporary
// CHECK:       %temporary = tile.buffer : tensor<M x 64 x f4E2M1FN>
// CHECK:       tile.matmul %temporary, %w
epi.func @temporary(%x: tensor<M x 48 x bf16>, %w: tensor<48 x 64 x f4E2M1FN>) {
  %q = epi.cast %x {to = f4E2M1FN}
  %y = epi.matmul %q, %w
  epi.return %y
}
