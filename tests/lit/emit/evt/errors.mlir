// RUN: fgc-opt %s --split-input-file --verify-diagnostics -p emit-evt

tile.func @f(%x: tensor<M x f32>) {
  %out = tile.buffer : tensor<M x f32>
  // expected-error @below {{run convert-tile-to-evt first}}
  tile.rows @k() attributes {domain = {m = M}} {
    %v = tile.load %x {index = #fgc.index<m>}
    tile.store %out, %v {index = #fgc.index<m>}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{has no cooperative tile of 192 rows}}
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}, majors = #tile.majors<{a = "k", b = "n"}>,
      schedule = #tile.schedule<{tile_m = 192, tile_n = 64, pingpong = false}>} {
    %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    evt.output %out, %acc {index = #fgc.index<m, n>, via = "tma"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %ends: tensor<G x i32>) {
  %out = tile.buffer : tensor<G x M x N x f32>
  evt.gemm @k() attributes {domain = {b = G, m = M, n = N, k = K}, majors = #tile.majors<{a = "k", b = "n"}>,
      schedule = #tile.schedule<{tile_m = 128, tile_n = 128, pingpong = true}>} {
    // expected-error @below {{cannot run a GEMM grouped along K; the "cutedsl" backend can}}
    %acc = evt.accumulator %x, %w, %ends {a = #fgc.index<m, k>, b = #fgc.index<k, j>, grouped_axis = "k"}
    evt.store %out, %acc {index = #fgc.index<b, m, n>}
  }
  tile.return %out
}
