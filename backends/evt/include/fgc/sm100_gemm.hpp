// CUTLASS's GEMMs for Blackwell's tensor cores around a graph, and how to start one. It has never run on hardware.
#pragma once

#include "sm100_maps.hpp"  // before CUTLASS

#include <cutlass/cutlass.h>

#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "sm100_nodes.hpp"

namespace fgc::sm100 {

// A view of an operand, with its contiguous dimension first and any batch last, and one of its blocked scales.
template <class T, auto Member, bool KMajor, class ScaleType = void, auto ScaleMember = nullptr> struct Operand {
  using Element = T;
  using Scale = ScaleType;
  static constexpr auto view = Member;
  static constexpr auto scales = ScaleMember;
  static constexpr bool k_major = KMajor, scaled = !std::is_void_v<Scale>;
  static constexpr int bits = cute::sizeof_bits_v<T>, alignment = 128 / bits;
  using Mx = std::conditional_t<bits == 4, cutlass::mx_float4_t<cutlass::float_e2m1_t>, cute::tuple<T, Scale>>;
  using Pair = std::conditional_t<is<Scale, cutlass::float_ue4m3_t>, cutlass::nv_float4_t<cutlass::float_e2m1_t>, Mx>;
  using ForBuilder = std::conditional_t<scaled, Pair, T>;

  template <class Stride> static Stride strides(View const& matrix) {
    if constexpr (KMajor) return {stride<T>(matrix, 1), {}, stride<T>(matrix, 2)};
    else return {{}, stride<T>(matrix, 1), stride<T>(matrix, 2)};
  }
};

// `M` by `N` is what one instruction covers, on one SM or on two.
template <int M, int N, int Sms, int ClusterM, int ClusterN, int Stages> struct Tiling {
  static constexpr int m = M, n = N, sms = Sms, stages = Stages;
  using Cluster = cute::Shape<cute::Int<ClusterM>, cute::Int<ClusterN>, cute::_1>;
  template <class One, class Two> using Either = std::conditional_t<Sms == 1, One, Two>;
};

template <class A, class T> auto kernel_schedule() {
  using namespace cutlass::gemm;
  if constexpr (!A::scaled)
    return typename T::template Either<KernelTmaWarpSpecialized1SmSm100, KernelTmaWarpSpecialized2SmSm100>{};
  else if constexpr (A::bits == 8)
    return typename T::template Either<KernelTmaWarpSpecialized1SmMxf8f6f4Sm100, KernelTmaWarpSpecialized2SmMxf8f6f4Sm100>{};
  else if constexpr (is<typename A::Scale, cutlass::float_ue8m0_t>)
    return typename T::template Either<KernelTmaWarpSpecialized1SmMxf4Sm100, KernelTmaWarpSpecialized2SmMxf4Sm100>{};
  else return typename T::template Either<KernelTmaWarpSpecialized1SmNvf4Sm100, KernelTmaWarpSpecialized2SmNvf4Sm100>{};
}

// Whether CUTLASS reads a tile of scales, each for `BlockK` elements of K, from where `to_blocked` puts them.
template <int BlockK> constexpr bool reads_blocked_scales() {
  typename cutlass::detail::Sm1xxBlockScaledConfig<BlockK>::SfAtom tile;
  for (int row = 0; row < 128; row++)
    for (int column = 0; column < 4; column++)
      if (tile(row, column * BlockK) != 16 * (row % 32) + 4 * (row / 32) + column) return false;
  return true;
}
static_assert(reads_blocked_scales<16>() && reads_blocked_scales<32>());

// Stands in for the operands and the scales of a GEMM with K = 0.
static __device__ __align__(128) char zeros[512];

template <class Nodes, class T, class A, class B> struct Gemm {
  using Arguments = typename Nodes::Arguments;
  using D = typename Nodes::D::Element;
  using ElementAccumulator = std::conditional_t<std::is_integral_v<typename A::Element>, i32, f32>;
  using Problem = cute::Shape<int, int, int, int>;
  using Columns = cutlass::layout::ColumnMajor;
  using Arch = cutlass::arch::Sm100;
  using Class = std::conditional_t<A::scaled, cutlass::arch::OpClassBlockScaledTensorOp, cutlass::arch::OpClassTensorOp>;
  using TileShape = cute::Shape<cute::Int<T::m>, cute::Int<T::n>, cute::Int<1024 / A::bits>>;

  // Two accumulators of 256 columns overlap by a sub-tile, which must leave room for the scales in tensor memory.
  using SubTile = std::conditional_t<A::scaled && T::n == 256, cute::Shape<cute::_128, cute::_64>,
                                     cutlass::epilogue::collective::EpilogueTileAuto>;
  using EpilogueSchedule =
      typename T::template Either<cutlass::epilogue::TmaWarpSpecialized1Sm, cutlass::epilogue::TmaWarpSpecialized2Sm>;
  using StrideD = cutlass::detail::TagToStrideC_t<Rows>;
  using Descriptor = cutlass::epilogue::collective::detail::Sm100EpilogueDescriptor<
      Class, TileShape, SubTile, ElementAccumulator, void, D, EpilogueSchedule, StrideD, StrideD, false, false>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, Class, TileShape, typename T::Cluster, SubTile, ElementAccumulator, ElementAccumulator,
      void, Rows, 16 / sizeof(D), D, Rows, 16 / sizeof(D),
      EpilogueSchedule, typename Nodes::template Visitor<Descriptor>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Arch, Class, typename A::ForBuilder, std::conditional_t<A::k_major, Rows, Columns>, A::alignment,
      typename B::ForBuilder, std::conditional_t<B::k_major, Columns, Rows>, B::alignment, ElementAccumulator, TileShape,
      typename T::Cluster, cutlass::gemm::collective::StageCount<T::stages>, decltype(kernel_schedule<A, T>())>::CollectiveOp;
  // The default scheduler hands out tiles by cluster launch control.
  using Kernel = cutlass::gemm::kernel::GemmUniversal<Problem, Mainloop, Epilogue, void>;
  static_assert(std::is_same_v<typename Epilogue::DispatchPolicy, typename Descriptor::DispatchPolicy>);

  static typename Mainloop::Arguments operands(Problem problem, View const& a, View const& b, char const* sa, char const* sb) {
    typename Mainloop::Arguments mainloop{
        reinterpret_cast<typename A::Element const*>(a.base), A::template strides<typename Mainloop::StrideA>(a),
        reinterpret_cast<typename B::Element const*>(b.base), B::template strides<typename Mainloop::StrideB>(b)};
    if constexpr (A::scaled) {
      mainloop.ptr_SFA = reinterpret_cast<typename A::Scale const*>(sa);
      mainloop.ptr_SFB = reinterpret_cast<typename B::Scale const*>(sb);
      mainloop.layout_SFA = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFA(problem);
      mainloop.layout_SFB = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFB(problem);
    }
    return mainloop;
  }

  // CUTLASS lays the scales of the batches end to end, with a stride of 32 bits. A caller's may lie anywhere.
  template <class Layout> static bool set_batch_stride(Layout& layout, View const& scales) {
    cute::get<2, 1>(layout.stride()) = int(scales.strides[1]);
    return scales.strides[1] <= INT32_MAX;
  }

  // CUTLASS asks that sizes be multiples of 16 bytes, where TMA needs that only of addresses and strides.
  // The host has seen to those, and has padded the rows of every result that needs it.
  static bool can_implement(typename Kernel::Arguments arguments) {
    auto [rows, columns, k, batches] = arguments.problem_shape;
    arguments.problem_shape = {cute::round_up(rows, 16), cute::round_up(columns, 16), cute::round_up(k, 32), batches};
    return Kernel::can_implement(arguments) && Kernel::get_workspace_size(arguments) == 0;
  }

  // Queues the GEMM, and returns null or why it could not.
  static char const* start(Arguments const& graph, int multiprocessors, cudaStream_t stream) {
    Point extent = Arguments::extent(graph);
    Problem problem{int(extent.m), int(extent.n), int(extent.k ? extent.k : 32), int(extent.b)};
    View const& output = graph.*Nodes::D::view;
    View sa{}, sb{};
    if constexpr (A::scaled) sa = graph.*A::scales, sb = graph.*B::scales;

    typename Kernel::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm, problem};
    arguments.mainloop = operands(problem, graph.*A::view, graph.*B::view, sa.base, sb.base);
    arguments.epilogue.thread = Nodes::template arguments<Descriptor>(graph);
    arguments.epilogue.ptr_D = reinterpret_cast<D*>(output.base);
    arguments.epilogue.dD = matrix_stride<D>(output);
    arguments.hw_info.sm_count = multiprocessors;
    arguments.scheduler.max_swizzle_size = int(std::min<i64>(graph.swizzle, 1024));
    if (!can_implement(arguments)) return "CUTLASS cannot implement this GEMM";
    if constexpr (A::scaled)
      if (!set_batch_stride(arguments.mainloop.layout_SFA, sa) || !set_batch_stride(arguments.mainloop.layout_SFB, sb))
        return "the scales of two batches must be under 2^31 bytes apart";

    typename Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);
    if (!extent.k) {  // the accumulator needs one k-tile to clear it, and TMA gives zeros outside a tensor
      View nothing{nullptr, {}, {0, 16, 16}, {}};
      if (cudaGetSymbolAddress(reinterpret_cast<void**>(&nothing.base), zeros)) return cudaGetErrorString(cudaGetLastError());
      Problem least{1, 1, 2, 1};
      params.mainloop = Mainloop::to_underlying_arguments(least, operands(least, nothing, nothing, nothing.base, nothing.base), nullptr);
    }
    dim3 grid = Kernel::get_grid_shape(params);
    if (grid.y > 65535 || grid.z > 65535) return "a GEMM on this target has at most 65535 batches, and as many tiles along N";

    cudaError_t error = cudaFuncSetAttribute(cutlass::device_kernel<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             Kernel::SharedStorageSize);
    if (error) return cudaGetErrorString(cudaGetLastError());
    cutlass::Status status = cutlass::gemm::device::GemmUniversalAdapter<Kernel>::run(params, stream);
    return status == cutlass::Status::kSuccess ? nullptr : "CUTLASS could not launch the GEMM";
  }
};

}  // namespace fgc::sm100
