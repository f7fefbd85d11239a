// A graph of nodes as the fusion callbacks of CUTLASS's SM90 TMA epilogue.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>

#include "groups.hpp"
#include "tile_nodes.hpp"

namespace fgc {

// `Width` is the columns of one accumulator. `Warpgroups` share a tile, and each takes 64 of every `mma_rows` rows.
template <int TileM, int TileN, int Width, int Warpgroups> struct Tile {
  static constexpr int m = TileM, n = TileN, width = Width, threads = 128 * Warpgroups;
  static constexpr int mma_rows = 64 * Warpgroups, elements = TileM * Width / threads;
};

// Element number `element` of one thread. `first` is the element that the arrays begin with.
// Only a `Ragged` tile may pass the problem's edge.
template <class TileShape, class Arguments, class ElementAccumulator, int Nodes, bool Ragged> struct TileSite {
  static constexpr bool ragged = Ragged;
  static constexpr int width = TileShape::width;
  Arguments const& arguments;
  char* shared;
  Values<Nodes>* const* held;
  ElementAccumulator const* registers;
  uint32_t* outputs;
  int first, thread;
  Point tile, at;
  int element, row, column;  // constants, once the loops over elements are unrolled

  __device__ __forceinline__ void move_to(int next) {
    element = next;
    row = next / (width / 2) * TileShape::mma_rows + next % 4 / 2 * 8;
    column = next % (width / 2) / 4 * 8 + next % 2;
    at = {tile.b, tile.m + tile_row(), tile.n + tile_column(), 0, tile.tm, tile.tn, tile.g};
  }

  __device__ __forceinline__ uint32_t tile_row() const { return uint32_t(thread) / 32 * 16 + uint32_t(thread) % 32 / 4 + row; }
  __device__ __forceinline__ uint32_t tile_column() const { return uint32_t(thread) % 4 * 2 + column; }
  __device__ __forceinline__ Values<Nodes>& values(int later = 0) { return *held[element + later - first]; }
  __device__ __forceinline__ void output(uint32_t bits) { outputs[element - first] = bits; }

  // The register with this row and the given column of the GEMM, in whichever lane has that column.
  __device__ __forceinline__ ElementAccumulator accumulator(int source) const {
    return registers[element / (width / 2) * (TileShape::n / 2) + source / 8 * 4 + (element & 2) + source % 2 - first];
  }

  __device__ __forceinline__ bool inside(int m, int n, int later = 0) const {
    Point extent = tile.limits(arguments);
    return !Ragged || ((!m || at.m < extent.m) && (!n || at.n + later < extent.n));
  }

  // How many elements back the arrays hold one from the same run of rows and columns, or 0. It is a constant.
  template <int M, int N> __device__ __forceinline__ int repeats() const {
    constexpr int run = std::gcd(N, width);
    int pair = N % 2 ? 0 : element & 1, lower = M % 16 ? 0 : element & 2;
    return pair + lower + 4 * ((run % 8 == 0) & (column % run >= 8) & (element - first >= 4));
  }

  __device__ __forceinline__ bool leads(int m, int n) const { return tile_row() % m == 0 && tile_column() % n == 0; }

  // Whether any thread's element here is the first of its run. It is a constant.
  __device__ __forceinline__ bool may_write(int m, int n) const {
    m = m ? m : TileShape::m, n = n ? n : width;
    return (m - row % m) % m < TileShape::mma_rows && (m % 16 || row % 16 == 0) &&
           (n - column % n) % n < 8 && (n % 2 || column % 2 == 0);
  }

  __device__ __forceinline__ bool writes(int m, int n) const {
    return inside(m, n) && leads(m ? m : 1, n ? n : 1) && (m || at.m == 0) && (n || at.n == 0);
  }
};

// The reductions that a sweep feeds.
template <class... Feeds> struct Closing {
  static constexpr bool shared = (false || ... || Feeds::shared);
  static constexpr int bits = 0;
  template <class Site> FGC_FN void fetch(Site&) {}
  template <class Site> FGC_FN void compute(Site& site) { (Feeds::close(site), ...); }
};

template <class Step> inline constexpr bool meets_in_shared_memory = false;
template <class... Feeds> inline constexpr bool meets_in_shared_memory<Closing<Feeds...>> = Closing<Feeds...>::shared;

// `Steps` are sweeps (`Pass`), with a `Closing` between each two. `D` is the type of the `Output` node, or void.
//
// With one sweep and one accumulator, each fragment is visited once, and the graph serves CUTLASS's own
// epilogue as it is. Otherwise that epilogue must be wrapped in `WholeTile`, and there is no D.
template <class TileShape, class GraphArguments, class D, int Nodes, int SharedBytes, class... Steps> struct Graph {
  static constexpr bool whole_tile = sizeof...(Steps) > 1 || TileShape::width < TileShape::n;
  using Arguments = GraphArguments;
  using Params = GraphArguments;
  using ElementAux = std::conditional_t<std::is_void_v<D>, cutlass::bfloat16_t, D>;
  using ElementD = D;
  using Shape = TileShape;
  struct SharedStorage { alignas(8) char tables[SharedBytes ? SharedBytes : 8]; };

  template <class Problem> static Params to_underlying_arguments(Problem const&, Arguments const& arguments, void*) {
    return arguments;
  }
  template <class Problem> static bool can_implement(Problem const&, Arguments const&) { return true; }
  template <class Problem> static size_t get_workspace_size(Problem const&, Arguments const&) { return 0; }
  template <class... Any> static cutlass::Status initialize_workspace(Any const&...) { return cutlass::Status::kSuccess; }

  Params const* params;
  CUTLASS_HOST_DEVICE Graph() {}
  CUTLASS_HOST_DEVICE Graph(Params const& params, SharedStorage const&) : params(&params) {}

  CUTLASS_DEVICE bool is_producer_load_needed() const { return false; }
  CUTLASS_DEVICE bool is_C_load_needed() const { return false; }
  template <class Any> CUTLASS_DEVICE auto get_producer_load_callbacks(Any const&) {
    return cutlass::epilogue::fusion::EmptyProducerLoadCallbacks{};
  }

  template <class Coordinates> FGC_FN Point origin(Coordinates const& tile) {
    uint32_t down = cute::get<0>(tile), across = cute::get<1>(tile);
    return {uint32_t(cute::get<3>(tile)), down * TileShape::m, across * TileShape::width, 0, down, across};
  }

  // Every thread of the consumer warpgroups that share the tile arrives and waits.
  FGC_FN void sync() {
    cutlass::arch::NamedBarrier::sync(TileShape::threads, cutlass::arch::ReservedNamedBarriers::EpilogueBarrier);
  }

  // Asks L2 for a share of the tile's full-size inputs. The producer warp calls it.
  FGC_FN void prefetch(Params const& params, Point tile, int share, int shares) {
    (Prefetch<TileShape, Steps>::of(params, tile, share, shares), ...);
  }

  // Goes in batches, and starts a batch's loads before it computes the first element.
  template <int Count, class Step, class Site> FGC_FN void take(Site& site) {
    constexpr int batch = std::gcd(Count, Step::bits && Step::bits <= 32 ? 16 : 8);
    if constexpr (meets_in_shared_memory<Step>) sync();  // the last tile's table has been read
#pragma unroll
    for (int start = 0; start < Count; start += batch) {
#pragma unroll
      for (int i = 0; i < batch; i++) site.move_to(site.first + start + i), Step::fetch(site);
#pragma unroll
      for (int i = 0; i < batch; i++) site.move_to(site.first + start + i), Step::compute(site);
    }
    if constexpr (meets_in_shared_memory<Step>) sync();  // every warp has written its cells
  }

  template <class Site, class... Held> FGC_FN void take_all(Site site, Held&&... each) {
    Values<Nodes>* held[] = {&each...};
    site.held = held;
    (take<sizeof...(Held), Steps>(site), ...);
  }

  // Each element's values are a variable of their own, because nvcc does not break up a large array.
  template <class Site, int... I> FGC_FN void visit(Site site, std::integer_sequence<int, I...>) {
    take_all(site, (void(I), Values<Nodes>())...);
  }

  // Takes `Count` elements from number `first` through every step, and gives the bits of D.
  template <int Count, class ElementAccumulator>
  FGC_FN void run(Params const& params, char* shared, Point tile, int thread, int first,
                  ElementAccumulator const* registers, uint32_t* outputs) {
    Params const arguments = params;  // or each store would have them read again
    auto start = [&](auto ragged) __attribute__((always_inline)) {
      using Site = TileSite<TileShape, Arguments, ElementAccumulator, Nodes, ragged>;
      visit(Site{arguments, shared, nullptr, registers, outputs, first, thread, tile}, std::make_integer_sequence<int, Count>{});
    };
    // Tiles inside the problem get code with no masks, where that adds little to the build.
    if constexpr (Nodes <= 32) {
      Point extent = tile.limits(arguments);
      if (tile.m + TileShape::m <= extent.m && tile.n + TileShape::width <= extent.n) return start(std::false_type{});
    }
    start(std::true_type{});
  }

  // Takes a thread's whole accumulator through every step.
  template <class Accumulators>
  FGC_FN void run_tile(Params const& params, SharedStorage& shared, Point tile, int thread, Accumulators const& accumulators) {
    // CUTLASS may cover the tile's width with several narrower instructions. The graph wants each 64 rows whole.
    constexpr int atom = decltype(cute::size<0>(accumulators))::value, per_mma = TileShape::n / 2;
    typename Accumulators::value_type registers[decltype(cute::size(accumulators))::value];
#pragma unroll
    for (int i = 0; i < sizeof registers / sizeof *registers; i++)
      registers[i] = accumulators(i % atom, i / per_mma, i % per_mma / atom);
    run<TileShape::elements>(params, shared.tables, tile, thread, 0, registers, nullptr);
  }

  struct Callbacks : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
    Params const* params;
    Point tile;
    int thread, subtile_columns;

    template <class ElementAccumulator, int Size>
    CUTLASS_DEVICE auto visit(cutlass::Array<ElementAccumulator, Size> const& fragment, int v, int down, int across) {
      uint32_t bits[Size] = {};
      int first = (down * TileShape::n + across * subtile_columns) / 2 + v * Size;
      run<Size>(*params, nullptr, tile, thread, first, fragment.data(), bits);
      cutlass::Array<ElementAux, Size> result;
#pragma unroll
      for (int i = 0; i < Size; i++) {
        if constexpr (is<ElementAux, float>) result[i] = __uint_as_float(bits[i]);
        else result[i] = ElementAux::bitcast(uint16_t(bits[i]));
      }
      return result;
    }
  };

  template <bool, class Any> CUTLASS_DEVICE auto get_consumer_store_callbacks(Any const& given) {
    return Callbacks{{}, params, origin(given.tile_coord_mnkl), given.thread_idx, int(cute::size<1>(given.epi_tile))};
  }
};

// Stands in for a collective epilogue with no D, so that its graph sees the whole accumulator, as many times as
// it needs. It takes only types from `Epilogue`, whose tensor maps would take nvcc long to derive.
template <class Epilogue> struct WholeTile {
  using Tree = typename Epilogue::FusionCallbacks;
  using ThreadEpilogueOp = typename Epilogue::ThreadEpilogueOp;
  using ElementC = typename Epilogue::ElementC;
  using ElementD = typename Epilogue::ElementD;
  using StrideC = typename Epilogue::StrideC;
  using StrideD = typename Epilogue::StrideD;
  using GmemTiledCopyC = typename Epilogue::GmemTiledCopyC;
  using GmemTiledCopyD = typename Epilogue::GmemTiledCopyD;
  using LoadPipeline = typename Epilogue::LoadPipeline;
  using LoadPipelineState = typename Epilogue::LoadPipelineState;
  using StorePipeline = typename Epilogue::StorePipeline;
  using StorePipelineState = typename Epilogue::StorePipelineState;
  using PipelineStorage = typename Epilogue::PipelineStorage;
  using Arguments = typename Epilogue::Arguments;
  using Params = typename Tree::Params;
  struct alignas(1024) TensorStorage { typename Tree::SharedStorage thread; };  // the mainloop's stages follow
  using SharedStorage = TensorStorage;
  static constexpr bool RequiresTransactionBytes = false;

  template <class Problem> static Params to_underlying_arguments(Problem const&, Arguments const& arguments, void*) {
    return arguments.thread;
  }
  template <class... Any> static bool can_implement(Any const&...) { return true; }
  template <class... Any> static size_t get_workspace_size(Any const&...) { return 0; }
  template <class... Any> static cutlass::Status initialize_workspace(Any const&...) { return cutlass::Status::kSuccess; }
  template <class Shape> CUTLASS_HOST_DEVICE static constexpr int get_load_pipe_increment(Shape) { return 1; }
  template <class Shape> CUTLASS_HOST_DEVICE static constexpr int get_store_pipe_increment(Shape) { return 1; }
  FGC_FN void prefetch_tma_descriptors(Params const&) {}

  Params const& params;
  CUTLASS_HOST_DEVICE WholeTile(Params const& params, TensorStorage&) : params(params) {}

  FGC_FN bool is_producer_load_needed() { return false; }
  template <class... Any> FGC_FN auto load(LoadPipeline, LoadPipelineState state, Any const&...) { return state; }
  FGC_FN auto load_tail(LoadPipeline, LoadPipelineState state) { return state; }

  template <class Problem, class TileShape, class Coordinates, class Accumulators, class Mma>
  CUTLASS_DEVICE auto store(LoadPipeline, LoadPipelineState loads, StorePipeline, StorePipelineState stores, Problem,
                            TileShape, Coordinates tile, Accumulators const& accumulators, Mma, int thread,
                            TensorStorage& storage, int = -1) {
    Tree::run_tile(params, storage.thread, Tree::origin(tile), thread, accumulators);
    return cute::make_tuple(loads, stores);
  }

  FGC_FN auto store_tail(LoadPipeline, LoadPipelineState loads, StorePipeline, StorePipelineState stores) {
    return cute::make_tuple(loads, stores);
  }
};

}  // namespace fgc
