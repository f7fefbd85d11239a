// The kernel for work that no GEMM holds: finishing partial sums, wide reductions, permutations.
//
// `Lanes` threads share a row. They loop along it once for each reduction and once for each extent along
// which something is stored. With `Down`, neighbouring threads take neighbouring rows.
#pragma once

#include <cuda_runtime.h>

#include "groups.hpp"
#include "nodes.hpp"

namespace fgc {

constexpr int row_threads = 256;

struct RowPoint { int64_t m, n; };

template <class Arguments, int Nodes, int Lanes, bool Down> struct RowSite {
  static constexpr int lanes = Lanes, distance = Down ? row_threads / Lanes : 1;
  Arguments const& arguments;
  int share, shares;
  RowPoint at;
  bool within, looping;
  Values<Nodes> held;

  __device__ __forceinline__ int lane() const { return threadIdx.x / distance % Lanes; }
  __device__ __forceinline__ Values<Nodes>& values(int = 0) { return held; }
  template <int, int> __device__ __forceinline__ int repeats() const { return 0; }
  __device__ __forceinline__ bool inside(int, int) const { return within; }
  __device__ __forceinline__ bool may_write(int, int) const { return true; }
  __device__ __forceinline__ bool writes(int, int) const { return within && (looping || (lane() == 0 && share == 0)); }

  // Calls `body` at this thread's positions of one of `parts` shares of a loop.
  template <class Extent, class Body> __device__ __forceinline__ void loop_along(int part, int parts, Body body) {
    int64_t extent = Extent::of(arguments, at).along[0];
    RowSite site = *this;
    site.looping = true;
#pragma unroll 4
    for (site.at.n = part * Lanes + lane(); site.at.n < extent; site.at.n += parts * Lanes) body(site);
  }
};

// Visits nodes, which end with stores, along a loop.
template <class Extent, class... Nodes> struct Along {
  template <class Site> FGC_FN void visit(Site& row) {
    row.template loop_along<Extent>(row.share, row.shares, [](Site& site) { Pass<Nodes...>::visit(site); });
  }
};

// Combines the values of `Input` along a loop, in a fixed order. `Body` computes them.
template <class Combine, class Extent, class Input, class Body> struct ReduceRow {
  using Type = typename Input::Type;

  template <int, class Site> FGC_FN Type visit(Site& row) {
    Type total = ops::identity<Combine, Type>();
    row.template loop_along<Extent>(0, 1, [&](Site& site) {
      Body::visit(site);
      total = Combine::of(total, site.values().template get<Type>(Input::id));
    });
    constexpr int span = Site::distance * Site::lanes, rest = Site::distance > 32 ? Site::distance : span < 32 ? span : 32;
#pragma unroll
    for (int distance = Site::distance; distance < rest; distance *= 2)
      total = Combine::of(total, Type(__shfl_xor_sync(~0u, total, distance)));
    if constexpr (rest < span) {
      __shared__ Type table[row_threads];
      table[threadIdx.x] = total;
      __syncthreads();  // every thread of the CTA has written its total
      Type const* first = table + threadIdx.x / span * span + threadIdx.x % rest;
      total = *first;
#pragma unroll
      for (int i = rest; i < span; i += rest) total = Combine::of(total, first[i]);
      __syncthreads();  // every thread has read the table, which is free for the next reduction
    }
    return total;
  }
};

template <class Arguments, int Nodes, int Lanes, bool Down, class Steps>
__global__ __launch_bounds__(row_threads) void row_kernel(__grid_constant__ Arguments const arguments) {
  constexpr int height = row_threads / Lanes;
  int64_t rows = Arguments::rows(arguments), bands = (rows + height - 1) / height;
  // With few rows, several CTAs repeat a band's reductions and share its stores.
  int shares = gridDim.x > bands ? gridDim.x / bands : 1;
  for (int64_t work = blockIdx.x; work < bands * shares; work += gridDim.x) {
    int64_t row = work / shares * height + (Down ? threadIdx.x % height : threadIdx.x / Lanes);
    RowSite<Arguments, Nodes, Lanes, Down> site{arguments, int(work % shares), shares, {row, 0}, row < rows, false, {}};
    Steps::visit(site);
  }
}

template <class Arguments, int Nodes, int Lanes, bool Down, class Steps> struct Rows {
  // Queues the kernel, and returns null or why it could not.
  static char const* start(Arguments const& arguments, int64_t ctas, cudaStream_t stream) {
    row_kernel<Arguments, Nodes, Lanes, Down, Steps><<<ctas, row_threads, 0, stream>>>(arguments);
    cudaError_t error = cudaGetLastError();
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
  }
};

}  // namespace fgc
