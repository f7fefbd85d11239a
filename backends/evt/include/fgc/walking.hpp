// The kernel for block-scaled and grouped products, over the same collectives as a dense one.
//
// CUTLASS's dense kernels give every tile the same steps and a fixed first row, and do not tell the consumers'
// mainloop which tile it has. Its grouped kernels need each group's pointers and sizes in memory beforehand.
#pragma once

#include "gemm.hpp"

namespace fgc {

// Which tiles a GEMM has, and in what order. Work is numbered by clusters, which sweep panels of rows back and
// forth so that operands stay in L2. The threads of a warp must ask together.
//
// With `GroupEnds`, each group of rows has tiles of its own. So have the rows past the last, which sum only zeros.
template <class Loop, class GroupEnds> struct Walk {
  using Arguments = typename Loop::GraphArguments;
  static constexpr bool grouped = !std::is_void_v<GroupEnds>;
  static constexpr uint32_t span_m = Loop::tile_m * Loop::cluster_m, span_n = Arguments::width * Loop::cluster_n;
  static constexpr uint32_t panel_rows = 2048;

  Arguments const& arguments;
  uint32_t down, across, k_steps;
  uint32_t products, work;  // the work that has a product comes first

  FGC_FN uint32_t parts(uint32_t extent, uint32_t size) { return (extent + size - 1) / size; }

  CUTLASS_DEVICE Walk(Arguments const& arguments) : arguments(arguments) {
    Point extent = Arguments::extent(arguments);
    down = max(parts(extent.m, span_m), 1u), across = max(parts(extent.n, span_n), 1u);
    k_steps = parts(extent.k, Loop::depth);
    products = work = down * across * extent.b;
    if constexpr (grouped) {
      RowGroup rest = GroupEnds::template find<span_m>(arguments, extent.m, ~0u);
      products = rest.before * across;
      work = products + parts(rest.end - rest.start, span_m) * across;
    }
    if (k_steps == 0) products = 0;
  }

  CUTLASS_DEVICE int steps(uint32_t number) const { return number < products ? k_steps : 1; }

  // This block's tile. With no product, its one step loads from past the end of the operands, where TMA gives zeros.
  CUTLASS_DEVICE Point tile(uint32_t number) const {
    Point tile;
    if constexpr (grouped) {
      RowGroup group = GroupEnds::template find<span_m>(arguments, Arguments::extent(arguments).m, number / across);
      tile = place(number - group.before * across, parts(group.end - group.start, span_m));
      tile.m += group.start, tile.group_end = group.end;
      tile.g = max(min(int(group.number), GroupEnds::count(arguments) - 1), 0);
    } else {
      tile = place(number % (down * across), down);
      tile.b = number / (down * across);
    }
    tile.k = number < products ? 0 : max(k_steps, 1u) * Loop::depth;
    return tile;
  }

  // This block's tile in a matrix that is `bands` clusters high.
  CUTLASS_DEVICE Point place(uint32_t number, uint32_t bands) const {
    uint32_t full = min(arguments.swizzle > 0 ? arguments.swizzle : i64(panel_rows / span_m), i64(bands));
    uint32_t panel = number / (full * across), within = number % (full * across), height = min(bands - panel * full, full);
    uint32_t column = panel % 2 ? across - 1 - within / height : within / height;
    uint32_t tm = (panel * full + within % height) * Loop::cluster_m + blockIdx.x % Loop::cluster_m;
    uint32_t tn = column * Loop::cluster_n + blockIdx.y;
    return {0, tm * Loop::tile_m, tn * Arguments::width, 0, tm, tn};
  }
};

// Runs the collectives of a `Gemm` along a `Walk`. One warp loads. Two warpgroups compute, on one tile together or
// on alternate ones. TMA cannot clip a store at a group's end, so a grouped product has no D.
template <class Dense, class GroupEnds = void> struct Walking {
  using Tree = typename Dense::Tree;
  using Loop = typename Dense::Loop;
  using Epilogue = typename Dense::Epilogue;
  using Pipeline = typename Loop::Pipeline;
  using Turns = cutlass::OrderedSequenceBarrier<2, 2>;  // for the tensor cores, and for the epilogue's memory
  static constexpr bool pingpong = Dense::pingpong, has_d = !std::is_void_v<typename Dense::D>;
  static constexpr int MaxThreadsPerBlock = 384, MinBlocksPerMultiprocessor = 1;
  static_assert(std::is_void_v<GroupEnds> || !has_d);

  struct SharedStorage {
    typename Loop::Storage mainloop;
    typename Epilogue::TensorStorage epilogue;
    alignas(16) typename Loop::PipelineStorage stages;
    alignas(16) typename Epilogue::PipelineStorage loads;
    alignas(16) typename Turns::SharedStorage turns;
  };

  struct Params {
    typename Loop::Params mainloop;
    typename Epilogue::Params epilogue;
    typename Dense::Problem problem;
  };

  CUTLASS_DEVICE void operator()(Params const& params, char* memory) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL  // as in CUTLASS's kernels, the host's pass need not instantiate the collectives
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
    int warp = cutlass::canonical_warp_idx_sync(), team = cutlass::canonical_warp_group_idx() - 1;
    if (warp == 0 && cute::elect_one_sync()) {
      Loop::prefetch_tma_descriptors(params.mainloop);
      Epilogue::prefetch_tma_descriptors(params.epilogue);
    }

    typename Pipeline::Params roles;
    if (warp == 0) roles.role = Pipeline::ThreadCategory::Producer;
    if (team >= 0) roles.role = Pipeline::ThreadCategory::Consumer;
    roles.is_leader = threadIdx.x % 128 == 0;
    roles.num_consumers = Tree::Shape::threads;
    roles.transaction_bytes = params.mainloop.tma_transaction_bytes;
    Pipeline pipeline(shared.stages, roles, typename Dense::ClusterShape{});
    typename Epilogue::LoadPipeline loads(shared.loads, {});  // the epilogue takes one, and never uses it
    Turns turns(shared.turns, {uint32_t(team), 128});
    if constexpr (Loop::cluster_m * Loop::cluster_n > 1) cute::cluster_sync();
    else __syncthreads();

    uint32_t number = blockIdx.x / Loop::cluster_m, clusters = gridDim.x / Loop::cluster_m;
    Loop loop;
    if (team < 0) {
      cutlass::arch::warpgroup_reg_dealloc<40>();
      if (warp != 0) return;
      Walk<Loop, GroupEnds> walk(params.mainloop.graph);
      auto state = cutlass::make_producer_start_state<Pipeline>();
      for (; number < walk.work; number += clusters) {
        int steps = walk.steps(number);
        loop.load_tile(params.mainloop, pipeline, state, walk.tile(number), steps, cute::block_rank_in_cluster(), shared.mainloop);
        state.advance(steps);
      }
      loop.load_tail(pipeline, state);
      return;
    }

    cutlass::arch::warpgroup_reg_alloc<232>();
    Walk<Loop, GroupEnds> walk(params.mainloop.graph);
    Epilogue epilogue(params.epilogue, shared.epilogue);
    typename Epilogue::StorePipeline stores({/* always_wait */ true});
    auto store_state = cutlass::make_producer_start_state<typename Epilogue::StorePipeline>();
    typename Loop::State state;
    typename Loop::TiledMma mma;
    int thread = threadIdx.x % Tree::Shape::threads;
    auto pass_over = [&] { state.advance(walk.steps(number)), number += clusters; };
    if (pingpong && team == 1) pass_over();
    while (number < walk.work) {
      Point tile = walk.tile(number);
      auto sums = cute::partition_fragment_C(mma, cute::take<0, 2>(typename Dense::TileShape{}));
      if (pingpong) turns.wait();
      loop.mma(pipeline, state, sums, walk.steps(number), thread, shared.mainloop, params.mainloop, tile);
      if (pingpong) turns.arrive();
      loop.mma_tail(pipeline, state, walk.steps(number));
      if (pingpong) turns.wait();
      if constexpr (has_d) {
        auto place = cute::make_coord(int(tile.tm), int(tile.tn), cute::_, int(tile.b));
        store_state = cute::get<1>(epilogue.store(loads, {}, stores, store_state, params.problem, typename Dense::TileShape{},
                                                  place, sums, mma, thread, shared.epilogue));
        if (pingpong) epilogue.store_tail(loads, {}, stores, store_state);
      } else {
        Tree::run_tile(params.epilogue, shared.epilogue.thread, tile, thread, sums);
      }
      if (pingpong) turns.arrive(), pass_over();
      pass_over();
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
