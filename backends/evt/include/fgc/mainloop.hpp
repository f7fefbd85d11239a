// The mainloop: CUTLASS's, with a producer of our own, and with promotion for fp8.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/cuda_host_adapter.hpp>

#include "scales.hpp"

namespace fgc {

// `Rows` rows of A or columns of B, `Step` apart, from a view. `Where` gives K first and then the row.
template <auto Member, class Where, int Rows, int Step = 1, class BlockScales = void> struct Segment {
  static constexpr auto view = Member;
  using Start = Where;
  using Scaling = BlockScales;
  static constexpr int rows = Rows, step = Step;
};

// CUTLASS's mainloop, loading each stage from segments. Stacked parts, separate weights and broadcast
// batches so meet in one tile with nothing repacked.
//
// Where it `Promotes`, or has scales, each k-tile is multiplied apart and then added to the accumulators.
template <class Base, class Tree, bool Promotes, bool KMajorA, bool KMajorB, class A, class... B> struct Mainloop : Base {
  using GraphArguments = typename Tree::Arguments;
  using Pipeline = typename Base::MainloopPipeline;
  using State = typename Base::PipelineState;
  using Storage = typename Base::TensorStorage;
  using Cluster = typename Base::DispatchPolicy::ClusterShape;
  static constexpr int cluster_m = cute::size<0>(Cluster{}), cluster_n = cute::size<1>(Cluster{});
  static constexpr int tile_m = Tree::Shape::m, tile_n = Tree::Shape::n;
  static constexpr int tile_k = cute::size<2>(typename Base::TileShape{}), line_bytes = 128;
  static constexpr bool scaled = !std::is_void_v<typename A::Scaling>, promotes = Promotes || scaled;
  static constexpr int prefetching_k_tiles = 16;

  struct Arguments {
    CUtensorMap maps[1 + sizeof...(B)];
    GraphArguments graph;
    uint32_t tma_transaction_bytes = Base::TmaTransactionBytes;
  };
  using Params = Arguments;

  template <class Problem> static Params to_underlying_arguments(Problem const&, Arguments const& arguments, void*) {
    return arguments;
  }
  template <class Problem> static bool can_implement(Problem const&, Arguments const&) { return true; }

  template <class S> static constexpr int strip = std::gcd(S::rows, 64);
  template <class S> static constexpr int rank = sizeof S::Start::of(std::declval<GraphArguments>(), Point{}).along / 8;

  template <class S, bool KMajor, int MulticastCtas> static bool encode(GraphArguments const& graph, CUtensorMap* map) {
    View const& view = graph.*S::view;
    constexpr uint32_t inner = KMajor ? tile_k : strip<S>, outer = (KMajor ? S::rows * S::step : tile_k) / MulticastCtas;
    uint32_t box[5] = {inner, outer, 1, 1, 1};
    uint32_t element_strides[5] = {1, S::step, 1, 1, 1};
    auto type = tile_k == 32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
              : tile_k == 64 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
    auto swizzle = CUtensorMapSwizzle(KMajor ? 3 : __builtin_ctz(strip<S> / 8));
    return CUDA_SUCCESS == CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
        map, type, rank<S>, view.base, view.sizes, view.strides + 1, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }

  static bool encode(Arguments& arguments) {
    CUtensorMap* map = arguments.maps;
    return (encode<A, KMajorA, cluster_n>(arguments.graph, map++) && ... &&
            encode<B, KMajorB, cluster_m>(arguments.graph, map++));
  }

  CUTLASS_DEVICE static void prefetch_tma_descriptors(Params const& params) {
    for (auto& map : params.maps) cute::prefetch_tma_descriptor(&map);
  }

  // CUTLASS's kernel takes only the numbers of tiles from these.
  template <class Problem> CUTLASS_DEVICE auto load_init(Problem const& problem, Params const&) const {
    using namespace cute;
    auto tiles = [&](int count) {
      auto shape = make_shape(_1{}, _1{}, count, (get<2>(problem) - 1) / tile_k + 1, get<3>(problem));
      return make_tensor(static_cast<char*>(nullptr), shape, Stride<_0, _0, _0, _0, _0>{});
    };
    return make_tuple(tiles((get<0>(problem) - 1) / tile_m + 1), tiles((get<1>(problem) - 1) / tile_n + 1));
  }

  // Loads this CTA's slice of a segment into the CTAs of `multicast_mask`, and gives the next segment's place.
  template <class S, bool KMajor, int MulticastCtas>
  FGC_FN char* load_segment(Arguments const& own, int number, Point at, char* target, uint64_t* barrier,
                            int multicast_rank, uint16_t multicast_mask) {
    auto index = S::Start::of(own.graph, at);
    int line = multicast_rank * ((KMajor ? S::rows : tile_k) / MulticastCtas);
#pragma unroll
    for (int row = 0; row < S::rows; row += KMajor ? S::rows : strip<S>) {
      int k = index.along[0], first = index.along[1];
      int inner = KMajor ? k : first + row, outer = KMajor ? first + line * S::step : k + line;
      char* place = target + row * line_bytes + line * (KMajor ? line_bytes : 2 * strip<S>);
      auto issue = [&](auto... rest) {
        uint64_t policy = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
        if constexpr (MulticastCtas > 1)
          cute::SM90_TMA_LOAD_MULTICAST::copy(own.maps + number, barrier, multicast_mask, policy,
                                              place, inner, outer, rest...);
        else cute::SM90_TMA_LOAD::copy(own.maps + number, barrier, policy, place, inner, outer, rest...);
      };
      if constexpr (rank<S> == 2) issue();
      if constexpr (rank<S> == 3) issue(int(index.along[2]));
      if constexpr (rank<S> == 4) issue(int(index.along[2]), int(index.along[3]));
      if constexpr (rank<S> == 5) issue(int(index.along[2]), int(index.along[3]), int(index.along[4]));
    }
    return target + S::rows * line_bytes;
  }

  // The producer warp loads a tile's k-tiles from `at.k` on. Over the last few, it asks L2 for the epilogue's inputs.
  FGC_FN void load_tile(Params const& params, Pipeline pipeline, State state, Point at, int k_tiles,
                        uint32_t cta_rank, Storage& storage) {
    int rank_m = cta_rank % cluster_m, rank_n = cta_rank / cluster_m, shares = min(k_tiles, prefetching_k_tiles);
    uint16_t a_multicast_mask = 0, b_multicast_mask = ((1 << cluster_m) - 1) << rank_n * cluster_m;
    for (int i = 0; i < cluster_n; i++) a_multicast_mask |= 1 << (rank_m + i * cluster_m);
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles, ++state, at.k += tile_k) {
      if (cute::elect_one_sync()) {
        // Waits on the empty barrier for the consumers of every CTA that this one loads for. Then it arrives on the
        // full barrier, which also waits for the stage's bytes.
        pipeline.producer_acquire(state);
        uint64_t* barrier = pipeline.producer_get_barrier(state);
        char* a = reinterpret_cast<char*>(storage.smem_A.data()) + state.index() * tile_m * line_bytes;
        char* b = reinterpret_cast<char*>(storage.smem_B.data()) + state.index() * tile_n * line_bytes;
        int number = 0;
        load_segment<A, KMajorA, cluster_n>(params, number, at, a, barrier, rank_n, a_multicast_mask);
        ((b = load_segment<B, KMajorB, cluster_m>(params, ++number, at, b, barrier, rank_m, b_multicast_mask)), ...);
      }
      __syncwarp();  // the other lanes wait for the one that loads, which paces their prefetches
      if (k_tiles <= shares) Tree::prefetch(params.graph, at, (shares - k_tiles) * 32 + threadIdx.x % 32, shares * 32);
    }
  }

  template <class Inputs, class Coordinates, class Iterator>
  FGC_FN void load(Params const& params, Pipeline pipeline, State state, Inputs const&, Coordinates const& tile,
                   Iterator k_tile, int k_tiles, int, uint32_t cta_rank, Storage& storage) {
    Point at = Tree::origin(tile);
    // With K = 0 the one k-tile loads from past the end of the operands, where TMA gives zeros.
    at.k = (*k_tile + (GraphArguments::extent(params.graph).k == 0)) * tile_k;
    load_tile(params, pipeline, state, at, k_tiles, cta_rank, storage);
  }

  template <class Accumulators, class Adder>
  FGC_FN void promote(Pipeline pipeline, State state, Accumulators& accumulators, int k_tiles, int thread,
                      Storage& storage, Adder adder) {
    using namespace cute;
    typename Base::TiledMma mma;
    auto own = mma.get_slice(128 * __shfl_sync(~0u, thread / 128, 0));
    auto a = own.make_fragment_A(own.partition_A(make_tensor(make_smem_ptr(storage.smem_A.data()), typename Base::SmemLayoutA{})));
    auto b = own.make_fragment_B(own.partition_B(make_tensor(make_smem_ptr(storage.smem_B.data()), typename Base::SmemLayoutB{})));
    Accumulators partial;
    clear(accumulators);
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles, ++state) {
      pipeline.consumer_wait(state);  // on the full barrier, for the producer and its bytes
      warpgroup_fence_operand(partial);
      warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < size<2>(a); k++) {
        mma.accumulate_ = k ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
        cute::gemm(mma, a(_, _, k, state.index()), b(_, _, k, state.index()), partial);
      }
      warpgroup_commit_batch();
      adder.advance();
      warpgroup_wait<0>();
      warpgroup_fence_operand(partial);
      pipeline.consumer_release(state);  // arrives on the empty barrier of each CTA that loaded part of the stage
      adder.add(accumulators, partial);
    }
  }

  // Only scales need the `tile`, which CUTLASS's kernels do not pass.
  template <class Accumulators>
  CUTLASS_DEVICE void mma(Pipeline pipeline, State state, Accumulators& accumulators, int k_tiles, int thread,
                          Storage& storage, Params const& params, Point tile = {}) {
    if constexpr (scaled) {
      using ByRun = Scaler<Tree, tile_k, true, A, B...>;
      using ByColumn = Scaler<Tree, tile_k, false, A, B...>;
      if (ByRun::serves(params.graph, tile))
        promote(pipeline, state, accumulators, k_tiles, thread, storage, ByRun(params.graph, tile, thread));
      else
        promote(pipeline, state, accumulators, k_tiles, thread, storage, ByColumn(params.graph, tile, thread));
    } else if constexpr (promotes) {
      promote(pipeline, state, accumulators, k_tiles, thread, storage, Unscaled{});
    } else {
      // The base reads none of its parameters here. Real ones hold tensor maps that would take nvcc long to derive.
      Base::mma(pipeline, state, accumulators, k_tiles, thread, storage,
                *reinterpret_cast<typename Base::Params const*>(&params));
    }
  }

  CUTLASS_DEVICE void mma_tail(Pipeline pipeline, State state, int k_tiles) {
    if constexpr (!promotes) Base::mma_tail(pipeline, state, k_tiles);
  }
};

}  // namespace fgc
