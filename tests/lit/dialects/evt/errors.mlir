// RUN: fgc-opt %s --split-input-file --verify-diagnostics

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    tile.store %out, %acc {index = #fgc.index<m, n>, via = "tma"} // expected-error {{use evt.store}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    %one = epi.constant {value = 1}
    %y = epi.add %acc, %one // expected-error {{must be cast to f32 first}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    %y = epi.add %acc, %s // expected-error {{through evt.scalar}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    %y = evt.scalar %acc // expected-error {{takes a host scalar}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    %y = evt.reduce %acc {kind = "sum", group = [1, 8]} // expected-error {{needs an evt.next_sweep}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    evt.output %out, %acc {index = #fgc.index<m, n>, via = "direct"} // expected-error {{evt.output stores}}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %s: f32) {
  %out = tile.buffer : tensor<M x N x f32>
  // expected-error @below {{at most one evt.output}}
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    evt.output %out, %acc {index = #fgc.index<m, n>, via = "tma"}
    evt.output %out, %acc {index = #fgc.index<m, n>, via = "tma"}
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{inside evt.gemm, evt.next_sweep separates the sweeps; remove 'sweep'}}
    evt.store %out, %acc {index = #fgc.index<m, n>, sweep = 0}
  }
  tile.return %out
}

// -----

tile.func @f(%r: tensor<M x N x f32>) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.rows @k() attributes {domain = {m = M, n = N}} {
    // expected-error @below {{only an evt.gemm has sweeps}}
    evt.next_sweep
  }
  tile.return %out
}

// -----

tile.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %out = tile.buffer : tensor<M x N x f32>
  evt.gemm @k() attributes {domain = {m = M, n = N, k = K}} {
    %acc = evt.accumulator %x, %w {a = #fgc.index<m, k>, b = #fgc.index<k, j>}
    // expected-error @below {{evt.next_sweep gives 0 results, not 1}}
    %y = evt.next_sweep : f32
  }
  tile.return %out
}
