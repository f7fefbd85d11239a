// RUN: fgc-opt %s -p convert-epi-to-tile,select-schedule -o %t
// RUN: filecheck %s < %t
// RUN: fgc-opt %t -p emit-cutedsl | filecheck %s --check-prefix=CODE

// CHECK-LABEL: @mixed_fp8
// CHECK:       majors = #tile.majors<{a = "k", b = "k"}>
// CHECK:       tile.matmul %x, %w {{.*}} : f32
// CODE:        elements=('e5m2', 'e4m3')
// CODE:        promotes=True
epi.func @mixed_fp8(%x: tensor<M x K x f8E5M2>, %w: tensor<K x N x f8E4M3FN>) {
  %acc = epi.matmul %x, %w
  epi.return %acc
}

// CHECK-LABEL: @bytes
// CHECK:       tile.matmul %x, %w {{.*}} : i32
// CODE:        elements=('u8', 's8')
// CODE:        promotes=False
epi.func @bytes(%x: tensor<M x K x ui8>, %w: tensor<K x N x i8>) {
  %acc = epi.matmul %x, %w
  epi.return %acc
}

// A transposed table of scales is read where it lies. The second half of B may begin inside a block.
// CHECK-LABEL: @scaled
// CHECK:       tile.matmul %x, %w, %sx, %sw {{.*}}scale_a = #fgc.index<sm, sk>, scale_b = #fgc.index<sj, sk>
// CODE:        t.scale('a', {{.*}}, 1, 128)
// CODE:        t.scale('b', {{.*}} aligned=False)
epi.func @scaled(%x: tensor<M x 256 x f8E4M3FN>, %w: tensor<256 x N x f8E4M3FN>, %sx: tensor<M x 2 x f32>,
                 %sw: tensor<ceildiv(N, 128) x 2 x f32>) {
  %swt = epi.transpose %sw
  %acc = epi.scaled_matmul %x, %w, %sx, %swt {block_a = [1, 128], block_b = [128, 128]}
  %gate, %up = epi.split %acc {axis = 1}
  %y = epi.mul %gate, %up
  epi.return %y
}

// A tile knows its own group, and its stores stop at the group's end.
// CHECK-LABEL: @experts
// CHECK:       tile.matmul %x, %w, %ends {a = #fgc.index<m, k>, b = #fgc.index<g, k, j>, grouped_axis = "m"}
// CHECK:       tile.group %ends
// CHECK:       tile.store {{.*}} via = "tma"
// CODE:        t.groups(
// CODE:        t.position(lambda at: at['g'], {})
// CODE:        clipped=True
// CODE:        grouped_axis='m'
epi.func @experts(%x: tensor<M x K x bf16>, %w: tensor<G x K x N x bf16>, %ends: tensor<G x i32>,
                  %b: tensor<G x N x f32>) {
  %acc = epi.grouped_matmul %x, %w, %ends
  %expert = epi.group_index %ends : tensor<M x i32>
  %bias = epi.gather %b, %expert
  %y = epi.add %acc, %bias
  epi.return %y
}

// Only K can be A's contiguous axis.
// CHECK-LABEL: @column_sums
// CHECK:       majors = #tile.majors<{a = "k", b = "n"}>
// CHECK:       tile.rows {{.*}}a grouped GEMM's tiles begin at any row
epi.func @column_sums(%xt: tensor<K x M x bf16>, %w: tensor<G x K x N x bf16>, %ends: tensor<G x i32>) {
  %x = epi.transpose %xt
  %acc = epi.grouped_matmul %x, %w, %ends
  %sums = epi.reduce %acc {kind = "sum", axes = [0]}
  epi.return %sums
}

// Groups of K are batches. Ends that are computed go through memory first.
// CHECK-LABEL: @gradients
// CHECK:       tile.rows
// CHECK:       tile.gemm {{.*}}domain = {b = G, m = M, n = N, k = K}
// CHECK:       tile.matmul %dy, %x, %temporary {{.*}}grouped_axis = "k"
// CODE:        grouped_axis='k'
epi.func @gradients(%dy: tensor<M x K x bf16>, %x: tensor<K x N x bf16>, %wide: tensor<G x i64>) {
  %ends = epi.cast %wide {to = i32}
  %acc = epi.grouped_matmul %dy, %x, %ends
  epi.return %acc
}

// CHECK-LABEL: @groups_alone
// CHECK:       tile.rows
// CHECK:       tile.group %ends
// CODE:        t(group_of,
epi.func @groups_alone(%x: tensor<M x f32>, %ends: tensor<G x i32>) {
  %y = epi.group_index %ends : tensor<M x i32>
  epi.return %y
}
