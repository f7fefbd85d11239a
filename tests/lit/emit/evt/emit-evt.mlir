// RUN: fgc-opt %s --split-input-file -p 'convert-epi-to-tile,select-schedule{backend=evt,tile_m=128,tile_n=128,pingpong=true,cluster_m=1,cluster_n=1},convert-tile-to-evt' > %t
// RUN: filecheck %s --check-prefix NODES < %t
// RUN: fgc-opt %t --split-input-file -p emit-evt | filecheck %s --check-prefix CXX

// Conversions and host scalars become nodes. The first plain result is CUTLASS's D, and a shared value is one node.
// NODES-LABEL: @pointwise
// NODES:      %acc = evt.accumulator %x, %w
// NODES-NEXT: %[[B:.*]] = evt.load %b
// NODES-NEXT: %[[WIDE:.*]] = epi.cast %[[B]] {to = f32}
// NODES-NEXT: %z = epi.add %acc, %[[WIDE]]
// NODES-NEXT: evt.output %{{.*}}, %z
// NODES-NEXT: %[[ALPHA:.*]] = evt.scalar %alpha
// NODES-NEXT: %y = epi.mul %z, %[[ALPHA]]
// NODES-NEXT: evt.store %{{.*}}, %y
// CXX:      #include <fgc/gemm.hpp>
// CXX:      Tensor<1> [[BIAS:b_[0-9]+]];
// CXX-NEXT: uint64_t [[SCALAR:alpha_[0-9]+]];
// CXX:      Load<bf16, &Arguments::[[BIAS]], where_{{[0-9]+}}, 0, 1>
// CXX:      using [[Z:z_[0-9]+]] = Node<3, Compute<f32, ops::add>
// CXX-NEXT: Node<4, Output, [[Z]]>
// CXX-NEXT: Scalar<f32, &Arguments::[[SCALAR]]>
// CXX-NEXT: Compute<f32, ops::mul>, [[Z]],
// CXX:      StoreTile<f32,
// CXX:      using Tree = Graph<Shape, Arguments, float, 8, 0,
// CXX:      extern "C" char const* fgc_start_0(
epi.func @pointwise(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x bf16>, %alpha: f32) {
  %acc = epi.matmul %x, %w
  %z = epi.add %acc, %b
  %y = epi.mul %z, %alpha
  epi.return %z, %y
}

// -----

// An input that every head shares is a table. One that differs from head to head is not.
// NODES-LABEL: @table
// CXX:      using shared_{{[0-9]+}} = Node<1, LoadTable<f32,
// CXX:      using own_{{[0-9]+}} = Node<3, LoadTile<f32,
epi.func @table(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %shared: tensor<M x 1 x 128 x f32>,
                %own: tensor<M x N/128 x 128 x f32>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %heads = epi.reshape %acc : tensor<M x N/128 x 128 x f32>
  %z = epi.mul %heads, %shared
  %y = epi.add %z, %own
  epi.return %y
}

// -----

// A value waits for the sweep that needs it. Groups of 32 rows are 8 cells of 16 rows by 128 columns of f32.
// NODES-LABEL: @fed_back
// NODES:      evt.accumulator
// NODES-NEXT: evt.next_sweep
// NODES-NEXT: %top = evt.reduce %acc {kind = "max", group = [32, 1]}
// NODES:      evt.load %g
// NODES:      evt.store
// CXX:      using [[TOP:top_[0-9]+]] = Node<1, Reduce<f32, ops::max_, Group<32, 1, false>, Group<1>, 0>>;
// CXX:      = Pass<[[ACC:acc_[0-9]+]], Feed<[[TOP]], [[ACC]]>>;
// CXX-NEXT: = Closing<Feed<[[TOP]], [[ACC]]>>;
// CXX:      using Tree = Graph<Shape, Arguments, void, 6, 4096,
epi.func @fed_back(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %g: tensor<N x f32>) {
  %acc = epi.matmul %x, %w
  %groups = epi.reshape %acc : tensor<M/32 x 32 x N x f32>
  %top = epi.reduce %groups {kind = "max", axes = [1]}
  %less = epi.sub %groups, %top
  %y = epi.mul %less, %g
  epi.return %y
}

// -----

// Stacked halves are two segments of B. Partial sums are finished by a row kernel in the same file.
// NODES-LABEL: @gated
// NODES:      %{{.*}}, %{{.*}} = evt.accumulator
// NODES:      evt.rows
// CXX:      Node<0, Accumulator<f32, 0>>
// CXX:      Segment<&Arguments::w_{{[0-9]+}}, where_{{[0-9]+}}, 64, 1>
// CXX-NEXT: Node<1, Accumulator<f32, 64>>
// CXX:      Group<1>, Group<64, 1, true>
// CXX:      #include <fgc/rows.hpp>
// CXX:      ReduceRow<ops::add,
// CXX:      fgc_start_1(
epi.func @gated(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %gate, %up = epi.split %acc {axis = 1}
  %y = epi.mul %gate, %up
  %sums = epi.reduce %y {kind = "sum", axes = [1]}
  epi.return %sums
}

// -----

// Each segment carries its scales, indexed by the numbers of their blocks. The result is still CUTLASS's D.
// NODES-LABEL: @scaled
// NODES:      %acc = evt.accumulator %x, %w, %sx, %sw
// NODES-NEXT: evt.output
// CXX:      #include <fgc/walking.hpp>
// CXX:      using [[ROWS:scales_[0-9]+]] = Scales<f32, &Arguments::sx_{{[0-9]+}}, where_{{[0-9]+}}, 1, 128,
// CXX-NEXT: Segment<&Arguments::x_{{[0-9]+}}, where_{{[0-9]+}}, 128, 1, [[ROWS]]>
// CXX:      at.k, at.n
// CXX:      using [[COLUMNS:scales_[0-9]+]] = Scales<bf16, &Arguments::sw_{{[0-9]+}}, where_{{[0-9]+}}, 64, 256,
// CXX-NEXT: Segment<&Arguments::w_{{[0-9]+}}, where_{{[0-9]+}}, 128, 1, [[COLUMNS]]>
// CXX:      using Tree = Graph<Shape, Arguments, float,
// CXX:      using Kernel = Walking<Collectives>;
epi.func @scaled(%x: tensor<M x K x f8E4M3FN>, %w: tensor<K x N x f8E4M3FN>, %sx: tensor<M x ceildiv(K, 128) x f32>,
                 %sw: tensor<ceildiv(K, 256) x ceildiv(N, 64) x bf16>) {
  %acc = epi.scaled_matmul %x, %w, %sx, %sw {block_a = [1, 128], block_b = [256, 64]}
  epi.return %acc
}

// -----

// A tile knows its own group, and scans any other ends. Nothing goes out by TMA, which would pass the group's end.
// NODES-LABEL: @grouped
// NODES-NOT:  evt.output
// NODES:      evt.store {{.*}} via = "direct"
// CXX:      using [[ENDS:ends_[0-9]+]] = Ends<&Arguments::ends_
// CXX:      at.k, at.n, at.g
// CXX:      using own_{{[0-9]+}} = Node<{{[0-9]+}}, OwnGroup>;
// CXX:      using [[OTHERS:ends_[0-9]+]] = Ends<&Arguments::others_
// CXX-NEXT: GroupOf<[[OTHERS]], 1, 0>
// CXX:      using Tree = Graph<Shape, Arguments, void,
// CXX:      using Kernel = Walking<Collectives, [[ENDS]]>;
epi.func @grouped(%x: tensor<M x K x bf16>, %w: tensor<G x K x N x bf16>, %ends: tensor<G x i32>,
                  %others: tensor<H x i32>, %b: tensor<G x N x f32>, %c: tensor<H x N x f32>) {
  %acc = epi.grouped_matmul %x, %w, %ends
  %own = epi.group_index %ends : tensor<M x i32>
  %bias = epi.gather %b, %own
  %z = epi.add %acc, %bias
  %other = epi.group_index %others : tensor<M x i32>
  %factor = epi.gather %c, %other
  %y = epi.mul %z, %factor
  epi.return %y
}
