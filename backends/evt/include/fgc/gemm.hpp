// A CUTLASS GEMM around a graph, and how to start it.
#pragma once

#include <cutlass/cutlass.h>

#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include "graph.hpp"

namespace fgc {

// `Rows` rows of A or columns of B, `Step` apart, from a view. `Where` gives K first and then the row.
template <auto Member, class Where, int Rows, int Step = 1> struct Segment {
  static constexpr auto view = Member;
  using Start = Where;
  static constexpr int rows = Rows, step = Step;
};

// CUTLASS's mainloop, loading each stage from segments. Stacked parts, separate weights and broadcast
// batches so meet in one tile with nothing repacked.
template <class Base, class GraphArguments, bool KMajorA, bool KMajorB, class A, class... B> struct Mainloop : Base {
  using Cluster = typename Base::DispatchPolicy::ClusterShape;
  static constexpr int cluster_m = cute::size<0>(Cluster{}), cluster_n = cute::size<1>(Cluster{});
  static constexpr int tile_m = cute::size<0>(typename Base::TileShape{}), tile_n = cute::size<1>(typename Base::TileShape{});
  static constexpr int depth = cute::size<2>(typename Base::TileShape{}), line_bytes = 128;

  struct Arguments {
    CUtensorMap maps[1 + sizeof...(B)];
    GraphArguments graph;
  };
  struct Params : Base::Params { Arguments own; };

  template <class Problem> static Params to_underlying_arguments(Problem const&, Arguments const& arguments, void*) {
    Params params{};
    params.own = arguments;
    return params;
  }
  template <class Problem> static bool can_implement(Problem const&, Arguments const&) { return true; }

  template <class S> static constexpr int strip = std::gcd(S::rows, 64);
  template <class S> static constexpr int rank = sizeof S::Start::of(std::declval<GraphArguments>(), Point{}).along / 8;

  template <class S, bool KMajor, int Sharers> static bool encode(GraphArguments const& graph, CUtensorMap* map) {
    View const& view = graph.*S::view;
    constexpr uint32_t inner = KMajor ? depth : strip<S>, outer = (KMajor ? S::rows * S::step : depth) / Sharers;
    uint32_t box[5] = {inner, outer, 1, 1, 1};
    uint32_t steps[5] = {1, S::step, 1, 1, 1};
    auto type = depth == 32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : depth == 64 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
    auto swizzle = CUtensorMapSwizzle(KMajor ? 3 : __builtin_ctz(strip<S> / 8));
    return CUDA_SUCCESS == CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
        map, type, rank<S>, view.base, view.sizes, view.strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }

  static bool encode(Arguments& arguments) {
    CUtensorMap* map = arguments.maps;
    return (encode<A, KMajorA, cluster_n>(arguments.graph, map++) && ... && encode<B, KMajorB, cluster_m>(arguments.graph, map++));
  }

  CUTLASS_DEVICE static void prefetch_tma_descriptors(Params const& params) {
    for (auto& map : params.own.maps) cute::prefetch_tma_descriptor(&map);
  }

  // The kernel takes only the numbers of tiles from these.
  template <class Problem> CUTLASS_DEVICE auto load_init(Problem const& problem, Params const&) const {
    using namespace cute;
    auto tiles = [&](auto rows, auto size) {
      auto whole = make_identity_tensor(make_shape(rows, get<2>(problem), get<3>(problem)));
      return local_tile(whole, make_shape(size, Int<depth>{}), make_coord(_, _, _));
    };
    return make_tuple(tiles(get<0>(problem), Int<tile_m>{}), tiles(get<1>(problem), Int<tile_n>{}));
  }

  // Loads this block's slice of a segment into all the blocks of `mask`, and gives the next segment's place.
  template <class S, bool KMajor, int Sharers>
  FGC_FN char* load_segment(Arguments const& own, int number, Point at, char* target, uint64_t* barrier, int share, uint16_t mask) {
    auto index = S::Start::of(own.graph, at);
    int line = share * ((KMajor ? S::rows : depth) / Sharers);
#pragma unroll
    for (int row = 0; row < S::rows; row += KMajor ? S::rows : strip<S>) {
      int k = index.along[0], first = index.along[1];
      int inner = KMajor ? k : first + row, outer = KMajor ? first + line * S::step : k + line;
      char* place = target + row * line_bytes + line * (KMajor ? line_bytes : 2 * strip<S>);
      auto issue = [&](auto... rest) {
        uint64_t policy = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
        if constexpr (Sharers > 1) cute::SM90_TMA_LOAD_MULTICAST::copy(own.maps + number, barrier, mask, policy, place, inner, outer, rest...);
        else cute::SM90_TMA_LOAD::copy(own.maps + number, barrier, policy, place, inner, outer, rest...);
      };
      if constexpr (rank<S> == 2) issue();
      if constexpr (rank<S> == 3) issue(int(index.along[2]));
      if constexpr (rank<S> == 4) issue(int(index.along[2]), int(index.along[3]));
      if constexpr (rank<S> == 5) issue(int(index.along[2]), int(index.along[3]), int(index.along[4]));
    }
    return target + S::rows * line_bytes;
  }

  template <class Inputs, class Coordinates, class Iterator>
  CUTLASS_DEVICE void load(Params const& params, typename Base::MainloopPipeline pipeline, typename Base::PipelineState state,
                           Inputs const&, Coordinates const& tile, Iterator step, int steps, int, uint32_t block,
                           typename Base::TensorStorage& storage) {
    if (!cute::elect_one_sync()) return;
    Arguments const& own = params.own;
    int rank_m = block % cluster_m, rank_n = block / cluster_m;
    uint16_t same_row = 0, same_column = ((1 << cluster_m) - 1) << rank_n * cluster_m;
    for (int i = 0; i < cluster_n; i++) same_row |= 1 << (rank_m + i * cluster_m);
    // With K = 0 the one step loads from past the end of the operands, where TMA gives zeros.
    uint32_t skipped = GraphArguments::extent(own.graph).k == 0;
    Point at{uint32_t(cute::get<3>(tile)), uint32_t(cute::get<0>(tile)) * tile_m, uint32_t(cute::get<1>(tile)) * GraphArguments::width};
#pragma unroll 1
    for (; steps > 0; --steps, ++step, ++state) {
      pipeline.producer_acquire(state);
      uint64_t* barrier = pipeline.producer_get_barrier(state);
      at.k = (*step + skipped) * depth;
      char* a = reinterpret_cast<char*>(storage.smem_A.data()) + state.index() * tile_m * line_bytes;
      char* b = reinterpret_cast<char*>(storage.smem_B.data()) + state.index() * tile_n * line_bytes;
      int number = 0;
      load_segment<A, KMajorA, cluster_n>(own, number, at, a, barrier, rank_n, same_row);
      ((b = load_segment<B, KMajorB, cluster_m>(own, ++number, at, b, barrier, rank_m, same_column)), ...);
    }
  }
};

// The operands' types. With `FastAccum`, the sums of fp8 products stay in the tensor cores.
template <class ElementA, class ElementB = ElementA, bool FastAccum = false> struct Operands {
  using A = ElementA;
  using B = ElementB;
  using Sum = std::conditional_t<std::is_integral_v<A>, i32, f32>;
  using Pingpong = std::conditional_t<FastAccum, cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum,
                                      cutlass::gemm::KernelTmaWarpSpecializedPingpong>;
  using Cooperative = std::conditional_t<FastAccum, cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8FastAccum,
                                         cutlass::gemm::KernelTmaWarpSpecializedCooperative>;
};

// `Segments` are A's and then B's.
template <class Tree, class Types, bool KMajorA, bool KMajorB, bool Pingpong, int ClusterM, int ClusterN, class... Segments>
struct Gemm {
  using Arguments = typename Tree::Arguments;
  using D = typename Tree::ElementD;
  using Shape = typename Tree::Shape;
  using Element = typename Types::A;
  using Sum = typename Types::Sum;
  using TileShape = cute::Shape<cute::Int<Shape::m>, cute::Int<Shape::n>, cute::Int<128 / sizeof(Element)>>;
  using ClusterShape = cute::Shape<cute::Int<ClusterM>, cute::Int<ClusterN>, cute::_1>;
  using Rows = cutlass::layout::RowMajor;
  using Columns = cutlass::layout::ColumnMajor;
  static constexpr int alignment = 16 / sizeof(Element), output_alignment = 16 / sizeof(typename Tree::ElementAux);

  using StockEpilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
      cute::Shape<cute::Int<Shape::block_rows>, cute::Int<std::gcd(Shape::n, 32)>>, Sum, float,
      void, Rows, output_alignment, D, Rows, output_alignment,
      std::conditional_t<Pingpong, cutlass::epilogue::TmaWarpSpecialized, cutlass::epilogue::TmaWarpSpecializedCooperative>,
      Tree>::CollectiveOp;
  using Epilogue = std::conditional_t<Tree::whole_tile, WholeTile<StockEpilogue>, StockEpilogue>;

  using StockMainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp,
      Element, std::conditional_t<KMajorA, Rows, Columns>, alignment,
      typename Types::B, std::conditional_t<KMajorB, Columns, Rows>, alignment, Sum, TileShape, ClusterShape,
      cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage)) + 1024>,
      std::conditional_t<Pingpong, typename Types::Pingpong, typename Types::Cooperative>>::CollectiveOp;
  using Loop = Mainloop<StockMainloop, Arguments, KMajorA, KMajorB, Segments...>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Loop, Epilogue>;

  // Queues the GEMM, and returns null or why it could not. `output` is the view of D, if there is one.
  static char const* start(Arguments const& graph, View const* output, int multiprocessors, cudaStream_t stream) {
    Point extent = Arguments::extent(graph);
    auto some = [](uint32_t size) { return int(size ? size : 1); };
    int columns = Shape::width == Shape::n ? some(extent.n) : cute::ceil_div(some(extent.n), Shape::width) * Shape::n;
    typename Kernel::Arguments arguments{};
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {some(extent.m), columns, some(extent.k), int(extent.b)};
    arguments.mainloop.graph = arguments.epilogue.thread = graph;
    if (!Loop::encode(arguments.mainloop)) return "the driver refused an operand's tensor map";
    if constexpr (!std::is_void_v<D>) {
      arguments.epilogue.ptr_D = reinterpret_cast<D*>(output->base);
      arguments.epilogue.dD = {i64(output->strides[1] / sizeof(D)), {}, i64(output->strides[2] / sizeof(D))};
    }
    arguments.hw_info.sm_count = multiprocessors;
    arguments.scheduler.max_swizzle_size = graph.swizzle > 0 && graph.swizzle < 8 ? graph.swizzle : 8;
    cutlass::Status status = cutlass::gemm::device::GemmUniversalAdapter<Kernel>().run(arguments, nullptr, stream);
    return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
  }
};

}  // namespace fgc
