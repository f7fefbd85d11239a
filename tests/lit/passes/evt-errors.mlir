// RUN: fgc-opt %s --split-input-file --verify-diagnostics -p emit-evt

tile.func @f(%x: tensor<M x f32>) {
  %out = tile.buffer : tensor<M x f32>
  // expected-error @below {{run convert-tile-to-evt first}}
  tile.rows @k() attributes {domain = {m = M}} {
    %v = tile.load %x {index = ["m"]}
    tile.store %out, %v {index = ["m"]}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = ["m", "k"], b = ["k", "j"]}
    tile.store %out, %acc {index = ["m", "n"], via = "tma"} // expected-error {{use evt.store}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = ["m", "k"], b = ["k", "j"]}
    %one = epi.constant {value = 1}
    %y = epi.add %acc, %one // expected-error {{must be cast to f32 first}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = ["m", "k"], b = ["k", "j"]}
    %y = epi.add %acc, %s // expected-error {{through evt.scalar}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = ["m", "k"], b = ["k", "j"]}
    %y = evt.scalar %acc // expected-error {{takes a host scalar}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = ["m", "k"], b = ["k", "j"]}
    %y = evt.reduce %acc {kind = "sum", group = [1, 8]} // expected-error {{needs an evt.next_sweep}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = ["m", "k"], b = ["k", "j"]}
    evt.output %out, %acc {index = ["n", "m"], via = "tma"} // expected-error {{evt.output stores}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{at most one evt.output}}
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = ["m", "k"], b = ["k", "j"]}
    evt.output %out, %acc {index = ["m", "n"], via = "tma"}
    evt.output %out, %acc {index = ["m", "n"], via = "tma"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{has no cooperative tile of 192 rows}}
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}, k_major = [true, false],
      schedule = {tile_m = 192, tile_n = 64, pingpong = false}} {
    %acc = evt.accumulator %x, %w {a = ["m", "k"], b = ["k", "j"]}
    evt.output %out, %acc {index = ["m", "n"], via = "tma"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %ends: tensor<G x i32>) {
  %out = tile.buffer : tensor<G x M x N x f32>
  evt.gemm @k() attributes {domain = {b = G, m = M, n = N, k = K}} {
    // expected-error @below {{cannot run a product grouped along K; the "cutedsl" backend can}}
    %acc = evt.accumulator %x, %w, %ends {a = ["m", "k"], b = ["k", "j"], cut = "k"}
    evt.store %out, %acc {index = ["b", "m", "n"]}
  }
  tile.return %out
}
