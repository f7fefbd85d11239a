// `compile` is the whole pipeline. The tile is pinned, so that it builds nothing to look for register spills.

// DEFINE: %{tile} = tile_m=128, tile_n=128, pingpong=true

// RUN: fgc-opt %s -p 'compile{%{tile}}' --print-ir-after-all -o %t.py 2> %t.stages
// RUN: filecheck %s < %t.py
// CHECK: from fgc.backends.cutedsl.prelude import *
// CHECK: t(scalar.sigmoid,
// CHECK: kernel = Sm90Gemm(
// CHECK: schedule=Schedule(tile_m=128, tile_n=128, pingpong=True,
// CHECK: accumulators=2,

// RUN: grep '^// IR after' %t.stages | filecheck %s --check-prefix PASSES
// PASSES:      IR after set-target
// PASSES-NEXT: IR after decompose
// PASSES-NEXT: IR after canonicalize
// PASSES-NEXT: IR after cse
// PASSES-NEXT: IR after fuse-prologues
// PASSES-NEXT: IR after hoist-slices
// PASSES-NEXT: IR after sum-matmuls
// PASSES-NEXT: IR after fuse-operands
// PASSES-NEXT: IR after analyze-broadcast
// PASSES-NEXT: IR after group-local-reduce
// PASSES-NEXT: IR after contract-outputs
// PASSES-NEXT: IR after partition-kernels
// PASSES-NEXT: IR after convert-epi-to-tile
// PASSES-NEXT: IR after join-gemms
// PASSES-NEXT: IR after assign-sweeps
// PASSES-NEXT: IR after select-schedule
// PASSES-NEXT: IR after place-reductions
// PASSES-NEXT: IR after emit-cutedsl

// It takes the IR of a later stage too, and keeps a schedule that is there.
// RUN: fgc-opt %s -p 'decompose,analyze-broadcast,contract-outputs,partition-kernels,compile{%{tile}}' | diff %t.py -
// RUN: fgc-opt %s -p 'convert-epi-to-tile,select-schedule{%{tile}, stages=2},compile{%{tile}}' | filecheck %s --check-prefix KEPT
// KEPT: schedule=Schedule({{.*}} stages=2,

// RUN: fgc-opt %s -p 'compile{backend=evt, fast_math=true, %{tile}}' | filecheck %s --check-prefix EVT
// EVT: #include <fgc/gemm.hpp>
// EVT: Compute<f32, ops::fast_sigmoid>

// On SM100 the split does not fuse.
// RUN: fgc-opt %s -p 'compile{target=sm_100a, backend=evt}' | filecheck %s --check-prefix SM100
// SM100: #include <fgc/sm100_gemm.hpp>
// SM100: #include <fgc/rows.hpp>

// RUN: not fgc-opt %s -p 'compile{shape="M"}' 2>&1 | filecheck %s --check-prefix SHAPE
// SHAPE: error: compile: shape needs sizes such as "M=4096, N=1024", not 'M'

epi.func @swiglu(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %gate, %up = epi.split %acc {axis = 1}
  %act = epi.silu %gate
  %y = epi.mul %act, %up
  epi.return %y
}
