// The kernel for block-scaled and grouped GEMMs, over the same collectives as a dense one.
//
// CUTLASS's dense kernels give every tile the same k-tiles and a fixed first row, and do not tell the consumers'
// mainloop which tile it has. Its grouped kernels need each group's pointers and sizes in memory beforehand.
#pragma once

#include "gemm.hpp"

namespace fgc {

// A static tile scheduler. Work is numbered by clusters. They take bands of rows, as high as the raster swizzle, back
// and forth so that operands stay in L2. The threads of a warp must ask together.
//
// With `GroupEnds`, each group of rows has tiles of its own. So have the rows past the last, whose accumulators are zero.
template <class Loop, class GroupEnds> struct TileScheduler {
  using Arguments = typename Loop::GraphArguments;
  static constexpr bool grouped = !std::is_void_v<GroupEnds>;
  static constexpr uint32_t span_m = Loop::tile_m * Loop::cluster_m, span_n = Arguments::width * Loop::cluster_n;
  static constexpr uint32_t band_rows = 2048;  // unless the caller gives a raster swizzle

  Arguments const& arguments;
  uint32_t down, across, dense_k_tiles;
  uint32_t multiplied_work, work;  // the work that has something to multiply comes first

  FGC_FN uint32_t parts(uint32_t extent, uint32_t size) { return (extent + size - 1) / size; }

  CUTLASS_DEVICE TileScheduler(Arguments const& arguments) : arguments(arguments) {
    Point extent = Arguments::extent(arguments);
    down = max(parts(extent.m, span_m), 1u), across = max(parts(extent.n, span_n), 1u);
    dense_k_tiles = parts(extent.k, Loop::tile_k);
    multiplied_work = work = down * across * extent.b;
    if constexpr (grouped) {
      RowGroup rest = GroupEnds::template find<span_m>(arguments, extent.m, ~0u);
      multiplied_work = rest.before * across;
      work = multiplied_work + parts(rest.end - rest.start, span_m) * across;
    }
    if (dense_k_tiles == 0) multiplied_work = 0;
  }

  CUTLASS_DEVICE int k_tiles_of(uint32_t number) const { return number < multiplied_work ? dense_k_tiles : 1; }

  // This CTA's work tile. With nothing to multiply, its one k-tile loads from past the end of the operands, where TMA
  // gives zeros.
  CUTLASS_DEVICE Point work_tile(uint32_t number) const {
    Point tile;
    if constexpr (grouped) {
      RowGroup group = GroupEnds::template find<span_m>(arguments, Arguments::extent(arguments).m, number / across);
      tile = rasterise(number - group.before * across, parts(group.end - group.start, span_m));
      tile.m += group.start, tile.group_end = group.end;
      tile.g = max(min(int(group.number), GroupEnds::count(arguments) - 1), 0);
    } else {
      tile = rasterise(number % (down * across), down);
      tile.b = number / (down * across);
    }
    tile.k = number < multiplied_work ? 0 : max(dense_k_tiles, 1u) * Loop::tile_k;
    return tile;
  }

  // This CTA's tile in a matrix that is `tiles_m` clusters high.
  CUTLASS_DEVICE Point rasterise(uint32_t number, uint32_t tiles_m) const {
    uint32_t raster_swizzle = min(arguments.swizzle > 0 ? arguments.swizzle : i64(band_rows / span_m), i64(tiles_m));
    uint32_t band = number / (raster_swizzle * across), within = number % (raster_swizzle * across);
    uint32_t height = min(tiles_m - band * raster_swizzle, raster_swizzle);  // the last band may be lower
    uint32_t column = band % 2 ? across - 1 - within / height : within / height;
    uint32_t tm = (band * raster_swizzle + within % height) * Loop::cluster_m + blockIdx.x % Loop::cluster_m;
    uint32_t tn = column * Loop::cluster_n + blockIdx.y;
    return {0, tm * Loop::tile_m, tn * Arguments::width, 0, tm, tn};
  }
};

// Runs the collectives of a `Gemm` under a `TileScheduler`. It has one producer warp and two consumer warpgroups, which
// share a tile (cooperative) or take alternate ones (ping-pong). TMA cannot clip a store at a group's end, so a grouped
// GEMM has no D.
template <class Dense, class GroupEnds = void> struct Walking {
  using Tree = typename Dense::Tree;
  using Loop = typename Dense::Loop;
  using Epilogue = typename Dense::Epilogue;
  using Pipeline = typename Loop::Pipeline;
  // In ping-pong, each consumer warpgroup waits before its mainloop and before its epilogue, and arrives for the other
  // after each. So they alternate on the tensor cores, and in the epilogue's shared memory.
  using OrderBarrier = cutlass::OrderedSequenceBarrier<2, 2>;
  static constexpr bool pingpong = Dense::pingpong, has_d = !std::is_void_v<typename Dense::D>;
  static constexpr int MaxThreadsPerBlock = 384, MinBlocksPerMultiprocessor = 1;
  static constexpr int producer_registers = 40, consumer_registers = 232;
  static_assert(std::is_void_v<GroupEnds> || !has_d);

  struct SharedStorage {
    typename Loop::Storage mainloop;
    typename Epilogue::TensorStorage epilogue;
    alignas(16) typename Loop::PipelineStorage stages;
    alignas(16) typename Epilogue::PipelineStorage loads;
    alignas(16) typename OrderBarrier::SharedStorage order_barrier;
  };

  struct Params {
    typename Loop::Params mainloop;
    typename Epilogue::Params epilogue;
    typename Dense::Problem problem;
  };

  CUTLASS_DEVICE void operator()(Params const& params, char* memory) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL  // as in CUTLASS's kernels, the host's pass need not instantiate the collectives
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
    int warp = cutlass::canonical_warp_idx_sync();
    int consumer = cutlass::canonical_warp_group_idx() - 1;  // or -1, in the producer warpgroup
    if (warp == 0 && cute::elect_one_sync()) {
      Loop::prefetch_tma_descriptors(params.mainloop);
      Epilogue::prefetch_tma_descriptors(params.epilogue);
    }

    typename Pipeline::Params roles;
    if (warp == 0) roles.role = Pipeline::ThreadCategory::Producer;
    if (consumer >= 0) roles.role = Pipeline::ThreadCategory::Consumer;
    roles.is_leader = threadIdx.x % 128 == 0;
    roles.num_consumers = Tree::Shape::threads;
    roles.transaction_bytes = params.mainloop.tma_transaction_bytes;
    Pipeline pipeline(shared.stages, roles, typename Dense::ClusterShape{});
    typename Epilogue::LoadPipeline loads(shared.loads, {});  // the epilogue takes one, and never uses it
    OrderBarrier order_barrier(shared.order_barrier, {uint32_t(consumer), 128});
    // Every thread of the cluster arrives and waits, so that none uses an mbarrier before it exists.
    if constexpr (Loop::cluster_m * Loop::cluster_n > 1) cute::cluster_sync();
    else __syncthreads();

    uint32_t number = blockIdx.x / Loop::cluster_m, clusters = gridDim.x / Loop::cluster_m;
    Loop loop;
    if (consumer < 0) {
      cutlass::arch::warpgroup_reg_dealloc<producer_registers>();
      if (warp != 0) return;
      TileScheduler<Loop, GroupEnds> scheduler(params.mainloop.graph);
      auto state = cutlass::make_producer_start_state<Pipeline>();
      for (; number < scheduler.work; number += clusters) {
        int k_tiles = scheduler.k_tiles_of(number);
        loop.load_tile(params.mainloop, pipeline, state, scheduler.work_tile(number), k_tiles,
                       cute::block_rank_in_cluster(), shared.mainloop);
        state.advance(k_tiles);
      }
      loop.load_tail(pipeline, state);  // other CTAs arrive on this one's empty barriers, so it must outlive them
      return;
    }

    cutlass::arch::warpgroup_reg_alloc<consumer_registers>();
    TileScheduler<Loop, GroupEnds> scheduler(params.mainloop.graph);
    Epilogue epilogue(params.epilogue, shared.epilogue);
    typename Epilogue::StorePipeline stores({/* always_wait */ true});
    auto store_state = cutlass::make_producer_start_state<typename Epilogue::StorePipeline>();
    typename Loop::State state;
    typename Loop::TiledMma mma;
    int thread = threadIdx.x % Tree::Shape::threads;
    auto advance = [&] { state.advance(scheduler.k_tiles_of(number)), number += clusters; };
    if (pingpong && consumer == 1) advance();
    while (number < scheduler.work) {
      Point tile = scheduler.work_tile(number);
      auto accumulators = cute::partition_fragment_C(mma, cute::take<0, 2>(typename Dense::TileShape{}));
      if (pingpong) order_barrier.wait();
      loop.mma(pipeline, state, accumulators, scheduler.k_tiles_of(number), thread, shared.mainloop,
               params.mainloop, tile);
      if (pingpong) order_barrier.arrive();
      loop.mma_tail(pipeline, state, scheduler.k_tiles_of(number));
      if (pingpong) order_barrier.wait();
      if constexpr (has_d) {
        auto place = cute::make_coord(int(tile.tm), int(tile.tn), cute::_, int(tile.b));
        store_state = cute::get<1>(epilogue.store(loads, {}, stores, store_state, params.problem, typename Dense::TileShape{},
                                                  place, accumulators, mma, thread, shared.epilogue));
        if (pingpong) epilogue.store_tail(loads, {}, stores, store_state);
      } else {
        Tree::run_tile(params.epilogue, shared.epilogue.thread, tile, thread, accumulators);
      }
      if (pingpong) order_barrier.arrive(), advance();
      advance();
    }
    epilogue.store_tail(loads, {}, stores, store_state);
#endif
  }

  // Queues the GEMM, and returns null or why it could not. It can use no more than `clusters`.
  static char const* start(typename Tree::Arguments const& graph, View const* output, i64 clusters, int multiprocessors,
                           cudaStream_t stream) {
    typename Loop::Arguments mainloop{};
    typename Epilogue::Arguments epilogue{};
    if (char const* fault = Dense::describe(graph, output, mainloop, epilogue)) return fault;
    auto problem = Dense::problem(graph);
    Params params{mainloop, Epilogue::to_underlying_arguments(problem, epilogue, nullptr), problem};
    constexpr int m = Loop::cluster_m, n = Loop::cluster_n, largest_gpc = 18;
    i64 resident = cutlass::gemm::kernel::detail::get_max_cta_occupancy(largest_gpc, {m, n, 1}, multiprocessors) / (m * n);
    return Dense::template launch<Walking>(params, dim3(m * std::min(clusters, resident), n), stream);
  }
};

}  // namespace fgc
