// RUN: fgc-opt %s -p 'set-target{target=sm_100a, backend=evt},convert-epi-to-tile,select-schedule' -o %t
// RUN: filecheck %s --input-file %t
// RUN: fgc-opt %t -p 'convert-tile-to-evt,emit-evt' -o %t.cu
// RUN: filecheck %s --input-file %t.cu --check-prefix CODE

// The option of convert-epi-to-tile divides the kernels in the same way.
// RUN: fgc-opt %s -p 'convert-epi-to-tile{mainloop=tcgen05}' | fgc-opt -p 'select-schedule{backend=evt, target=sm_100a}' | filecheck %s

// Kernels that were fused for SM90 cannot be scheduled.
// RUN: not fgc-opt %s -p 'set-target,convert-epi-to-tile,select-schedule{backend=evt, target=sm_100a}' 2>&1 | filecheck %s --check-prefix WHOLE
// WHOLE: error: tcgen05 cannot run this kernel; set the target before partition-kernels divides it

// Each kind of input has its stock node, but for one that is read across its contiguous axis.
// CHECK-LABEL: @nodes
// CHECK:       tile_m = 256, tile_n = 256, pingpong = false, cluster_m = 2, cluster_n = 2, {{.*}} mainloop = "tcgen05"
// CODE:        #include <fgc/sm100_gemm.hpp>
// CODE:        Node<0, sm100::Accumulator<f32>>
// CODE:        sm100::RowVector<bf16, &Arguments::b_
// CODE:        sm100::ColumnVector<f32, &Arguments::c_
// CODE:        sm100::Matrix<f32, &Arguments::r_
// CODE:        Load<f32, &Arguments::t_
// CODE:        sm100::StoreMatrix<f32, &Arguments::out_{{[0-9]+}}, true>
// CODE:        sm100::Result<bf16, &Arguments::out_
// CODE:        using A = sm100::Operand<cutlass::bfloat16_t, &Arguments::x_1, true>;
// CODE:        using B = sm100::Operand<cutlass::bfloat16_t, &Arguments::w_2, false>;
// CODE:        using Shape = sm100::Tiling<256, 256, 2, 2, 2, 3>;
epi.func @nodes(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x bf16>, %c: tensor<M x 1 x f32>,
                %r: tensor<M x N x f32>, %t: tensor<N x M x f32>) {
  %acc = epi.matmul %x, %w
  %z = epi.add %acc, %b
  %weighted = epi.mul %z, %c
  %sum = epi.add %weighted, %r
  %tt = epi.transpose %t
  %all = epi.add %sum, %tt
  %y = epi.cast %all {to = bf16}
  epi.return %y, %z
}

// A literal size or a bound picks the line of the table.
// CHECK-LABEL: @narrow
// CHECK:       tile_m = 128, tile_n = 192, pingpong = false, cluster_m = 2, cluster_n = 1
epi.func @narrow(%x: tensor<M x K x f16>, %w: tensor<K x N x f16>) attributes {bounds = {N = 384}} {
  %y = epi.matmul %x, %w
  epi.return %y
}

// CHECK-LABEL: @oblong
// CHECK:       tile_m = 256, tile_n = 256, pingpong = false, cluster_m = 2, cluster_n = 1
epi.func @oblong(%x: tensor<1024 x K x f16>, %w: tensor<K x 4096 x f16>) {
  %y = epi.matmul %x, %w
  epi.return %y
}

// CHECK-LABEL: @large
// CHECK:       tile_m = 256, tile_n = 256, pingpong = false, cluster_m = 2, cluster_n = 2
epi.func @large(%x: tensor<2048 x K x f16>, %w: tensor<K x 2048 x f16>) {
  %y = epi.matmul %x, %w
  epi.return %y
}

// CHECK-LABEL: @row_sums
// CHECK:       tile.store %temporary, %acc
// CHECK:       tile.rows {{.*}}this target's epilogue has only pointwise ops
epi.func @row_sums(%x: tensor<M x K x f16>, %w: tensor<K x N x f16>) {
  %acc = epi.matmul %x, %w
  %y = epi.reduce %acc {kind = "sum", axes = [1]}
  epi.return %y
}

// CHECK-LABEL: @plain_scales
// CHECK:       tile.rows @kernel0_scales_a
// CHECK:       tile.rows @kernel0_scales_b
// CHECK:       tile_m = 256, tile_n = 256, pingpong = false, cluster_m = 2, cluster_n = 1
// CHECK:       tile.matmul %x, %w, %blocked, %blocked
// CODE:        sm100::Operand<cutlass::float_e2m1_t, &Arguments::x_1, true, cutlass::float_ue4m3_t,
epi.func @plain_scales(%x: tensor<M x K x f4E2M1FN>, %w: tensor<N x K x f4E2M1FN>,
                       %sx: tensor<M x K/16 x f8E4M3FN>, %sw: tensor<K/16 x N x f8E4M3FN>) {
  %wt = epi.transpose %w
  %y = epi.scaled_matmul %x, %wt, %sx, %sw {block_a = [1, 16], block_b = [16, 1]}
  epi.return %y
}
