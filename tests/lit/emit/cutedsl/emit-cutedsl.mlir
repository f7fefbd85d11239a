// As the last pass it prints the source raw. Before another, it leaves tile.launch ops.
// RUN: fgc-opt %s --split-input-file -p 'convert-epi-to-tile,select-schedule{tile_m=128, tile_n=128, pingpong=true, cluster_m=1},emit-cutedsl' | filecheck %s
// RUN: fgc-opt %s --split-input-file -p 'convert-epi-to-tile,select-schedule{tile_m=128, tile_n=128, pingpong=true, cluster_m=1},emit-cutedsl{fast_math=true}' | filecheck %s --check-prefix FAST
// RUN: fgc-opt %s --split-input-file -p 'convert-epi-to-tile,select-schedule{tile_m=128, tile_n=128, pingpong=true, cluster_m=1},emit-cutedsl,cse' | filecheck %s --check-prefix IR

// CHECK: from fgc.backends.cutedsl.prelude import *
// CHECK: def program(t):
// CHECK: [[ACC:acc_[0-9]+]] = t.accumulator(0)
// CHECK: [[BIAS:b_[0-9]+]] = t.load({{.*}} staged=True)
// CHECK: [[Z:z_[0-9]+]] = t(scalar.add, [[ACC]], [[BIAS]])
// CHECK: t(scalar.exp, [[Z]])
// CHECK: t.store_tile(views[2], "f32", lambda at: [at['n'], at['m']],
// CHECK: kernel = Sm90Gemm(
// CHECK: schedule=Schedule(tile_m=128, tile_n=128, pingpong=True,
// CHECK: k_major=(True, False),
// FAST: t(scalar.add,
// FAST: t(scalar.fast_exp,
// IR-LABEL: tile.func @bias(
// IR-NOT: tile.gemm
// IR: tile.launch %b, %x, %w, %out {launch = #tile.launch<{threads = 384, {{.*}} source = "from fgc
epi.func @bias(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>) {
  %acc = epi.matmul %x, %w
  %z = epi.add %acc, %b
  %y = epi.exp %z
  epi.return %y
}

// -----

// The two parts lie side by side in the tile.
// CHECK: t.accumulator(0)
// CHECK: t.accumulator(64)
// CHECK: accumulators=2,
epi.func @stacked(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %p, %q = epi.split %acc {axis = 1}
  %y = epi.mul %p, %q
  epi.return %y
}

// -----

// Columns past N are masked, and the cluster's CTAs combine the rest.
// CHECK: t.reduce({{.*}}, "max", "f32", {{.*}} masked=('n',), level="cluster")
// CHECK: covered=('n',),
epi.func @bounded_rows(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) attributes {bounds = {N = 1024}} {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "max", axes = [1]}
  %y = epi.sub %acc, %r
  epi.return %y
}

// -----

// CHECK: kernel = Sm90Gemm(
// CHECK: from fgc.backends.cutedsl.prelude import *
// CHECK: kernel = RowKernel(
// CHECK: down=True,
// IR-LABEL: tile.func @column_sums(
// IR: tile.launch %partials, %x, %w {
// IR-NEXT: tile.launch %partials, %out {
epi.func @column_sums(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %r = epi.reduce %acc {kind = "sum", axes = [0]}
  epi.return %r
}
