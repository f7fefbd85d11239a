// A CUTLASS GEMM around a graph, and how to start it.
#pragma once

#include <cutlass/cutlass.h>

#include <cute/tensor.hpp>
#include <cutlass/device_kernel.h>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/gemm/collective/builders/sm90_gmma_builder.inl>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp>

#include "graph.hpp"
#include "mainloop.hpp"

namespace fgc {

// The operands' types. With `FastAccum`, fp8 accumulators stay in the tensor cores, with no promotion.
template <class ElementA, class ElementB = ElementA, bool FastAccum = false> struct Operands {
  using A = ElementA;
  using B = ElementB;
  using ElementAccumulator = std::conditional_t<std::is_integral_v<A>, i32, f32>;
  static constexpr bool fp8 = is<A, cutlass::float_e4m3_t, cutlass::float_e5m2_t>, promotes = fp8 && !FastAccum;
  // `Mainloop` promotes by itself, so CUTLASS never has to.
  using Pingpong = std::conditional_t<fp8, cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum,
                                      cutlass::gemm::KernelTmaWarpSpecializedPingpong>;
  using Cooperative = std::conditional_t<fp8, cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8FastAccum,
                                         cutlass::gemm::KernelTmaWarpSpecializedCooperative>;
};

// A collective epilogue that has no C to load, which spares nvcc the code for it.
template <class Epilogue> struct NoSource : Epilogue {
  using Epilogue::Epilogue;
  template <class Pipeline, class State, class... Any> FGC_FN State load(Pipeline, State state, Any const&...) { return state; }
};

// A raster order and swizzle for CUTLASS's tile scheduler. It takes bands that are `1 << log_swizzle` clusters
// wide, and computes the last one whole.
struct Raster {
  using Params = cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90Params;
  bool along_n;
  int log_swizzle;
  uint64_t clusters;

  // The widest bands that add under 2% to a matrix of `down` by `across` clusters, or else those asked for.
  static Raster over(uint64_t down, uint64_t across, bool along_n, i64 asked) {
    for (int log = 3;; log--) {
      if (asked > 0 && asked < 1 << log) continue;
      for (bool way : {along_n, !along_n}) {
        uint64_t cut = way ? down : across, padded = (((cut - 1) >> log) + 1) << log;
        if (50 * (padded - cut) < cut || (asked > 0 && cut >> log)) return {way, log, padded * (way ? across : down)};
      }
    }
  }
};

// `Segments` are A's and then B's.
template <class GraphTree, class Types, bool KMajorA, bool KMajorB, bool Pingpong, int ClusterM, int ClusterN, class... Segments>
struct Gemm {
  using Tree = GraphTree;
  using Arguments = typename Tree::Arguments;
  using D = typename Tree::ElementD;
  using Shape = typename Tree::Shape;
  using Element = typename Types::A;
  using ElementAccumulator = typename Types::ElementAccumulator;
  using Problem = cute::Shape<int, int, int, int>;
  using TileShape = cute::Shape<cute::Int<Shape::m>, cute::Int<Shape::n>, cute::Int<128 / sizeof(Element)>>;
  using ClusterShape = cute::Shape<cute::Int<ClusterM>, cute::Int<ClusterN>, cute::_1>;
  using Rows = cutlass::layout::RowMajor;
  using Columns = cutlass::layout::ColumnMajor;
  static constexpr int alignment = 16 / sizeof(Element), output_alignment = 16 / sizeof(typename Tree::ElementAux);
  static constexpr bool pingpong = Pingpong;

  using StockEpilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
      cute::Shape<cute::Int<Shape::mma_rows>, cute::Int<std::gcd(Shape::n, 32)>>,
      ElementAccumulator, float, void, Rows, output_alignment, D, Rows, output_alignment,
      std::conditional_t<Pingpong, cutlass::epilogue::TmaWarpSpecialized, cutlass::epilogue::TmaWarpSpecializedCooperative>,
      Tree>::CollectiveOp;
  using Epilogue = std::conditional_t<std::is_void_v<D>, WholeTile<StockEpilogue>, NoSource<StockEpilogue>>;

  using StockMainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp,
      Element, std::conditional_t<KMajorA, Rows, Columns>, alignment,
      typename Types::B, std::conditional_t<KMajorB, Columns, Rows>, alignment,
      ElementAccumulator, TileShape, ClusterShape,
      cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage)) + 1024>,
      std::conditional_t<Pingpong, typename Types::Pingpong, typename Types::Cooperative>>::CollectiveOp;
  using Loop = Mainloop<StockMainloop, Tree, Types::promotes, KMajorA, KMajorB, Segments...>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<Problem, Loop, Epilogue>;

  // An empty axis still has a tile, and a k-tile.
  static Problem problem(Arguments const& graph) {
    Point extent = Arguments::extent(graph);
    auto some = [](uint32_t size) { return int(size ? size : 1); };
    int columns = Shape::width == Shape::n ? some(extent.n) : cute::ceil_div(some(extent.n), Shape::width) * Shape::n;
    return {some(extent.m), columns, some(extent.k), int(extent.b)};
  }

  // Fills in the collectives' arguments, and returns null or why it could not.
  static char const* describe(Arguments const& graph, View const* output, typename Loop::Arguments& mainloop,
                              typename Epilogue::Arguments& epilogue) {
    mainloop.graph = epilogue.thread = graph;
    if constexpr (!std::is_void_v<D>) {
      epilogue.ptr_D = reinterpret_cast<D*>(output->base);
      epilogue.dD = {i64(output->strides[1] / sizeof(D)), {}, i64(output->strides[2] / sizeof(D))};
    }
    return Loop::encode(mainloop) ? nullptr : "the driver refused an operand's tensor map";
  }

  template <class Operator> static char const* launch(typename Operator::Params& params, dim3 grid, cudaStream_t stream) {
    constexpr int shared_bytes = sizeof(typename Operator::SharedStorage);
    static_assert(shared_bytes <= 227 * 1024);
    auto kernel = reinterpret_cast<void const*>(cutlass::device_kernel<Operator>);
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {ClusterM, ClusterN, 1};
    cudaLaunchConfig_t config{grid, dim3(Operator::MaxThreadsPerBlock), shared_bytes, stream, &cluster, ClusterM * ClusterN > 1};
    void* parameters[] = {&params};
    cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (error == cudaSuccess) error = cudaLaunchKernelExC(&config, kernel, parameters);
    return error == cudaSuccess ? nullptr : cudaGetErrorString(cudaGetLastError());
  }

  // Queues the GEMM, and returns null or why it could not. `output` is the view of D, if there is one.
  static char const* start(Arguments const& graph, View const* output, int multiprocessors, cudaStream_t stream) {
    static_assert(!Loop::scaled, "a scaled GEMM needs the kernel in walking.hpp");
    typename Kernel::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm, problem(graph)};
    if (char const* fault = describe(graph, output, arguments.mainloop, arguments.epilogue)) return fault;
    arguments.hw_info.sm_count = multiprocessors;

    auto [rows, columns, k, batches] = arguments.problem_shape;
    uint64_t down = cute::ceil_div(i64(rows), Shape::m * ClusterM), across = cute::ceil_div(i64(columns), Shape::n * ClusterN);
    Raster raster = Raster::over(down, across, down * ClusterM >= across * ClusterN, graph.swizzle);
    using Order = Raster::Params::RasterOrderOptions;
    arguments.scheduler.raster_order = raster.along_n ? Order::AlongN : Order::AlongM;
    auto params = Kernel::to_underlying_arguments(arguments, nullptr);
    dim3 grid = Kernel::get_grid_shape(params);
    // Given a swizzle, CUTLASS would pad both axes to whole bands, though they cut only one.
    params.scheduler.log_swizzle_size_ = raster.log_swizzle;
    params.scheduler.divmod_batch_ = cutlass::FastDivmodU64(raster.clusters * ClusterM * ClusterN);
    params.scheduler.blocks_per_problem_ = raster.clusters * ClusterM * ClusterN * batches;
    return launch<Kernel>(params, grid, stream);
  }
};

}  // namespace fgc
