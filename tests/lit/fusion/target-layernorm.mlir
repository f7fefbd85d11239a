// LayerNorm feeds whole rows of up to 2048 columns back. An SM90 cluster holds them, and SM80 has no clusters.

// DEFINE: %{fusion} = decompose,canonicalize,cse,analyze-broadcast,group-local-reduce,contract-outputs,partition-kernels
// DEFINE: %{tile} = tile_m=128, tile_n=128, warps_m=2, warps_n=2

// RUN: fgc-opt %examples/layernorm.mlir -p '%{fusion},convert-epi-to-tile,assign-sweeps,select-schedule,place-reductions,emit-cutedsl' | filecheck %s --check-prefix SM90
// SM90:     t.reduce({{.*}} level="cluster")
// SM90:     kernel = Sm90Gemm(
// SM90-NOT: RowKernel

// RUN: fgc-opt %examples/layernorm.mlir -p 'set-target{target=sm_80},%{fusion},convert-epi-to-tile,assign-sweeps,select-schedule{%{tile}},place-reductions,emit-cutedsl' -o %t
// RUN: filecheck %s --check-prefix SM80 < %t
// SM80: t.reduce({{.*}} level="grid")
// SM80: kernel = Sm80Gemm(
// SM80: kernel = RowKernel(

// A target that only select-schedule names holds for fusion too.
// RUN: fgc-opt %examples/layernorm.mlir -p '%{fusion},convert-epi-to-tile,select-schedule{target=sm_80, %{tile}},place-reductions,emit-cutedsl' | diff %t -

// RUN: fgc-opt %examples/layernorm.mlir -p 'compile{target=sm_80, %{tile}}' | diff %t -
