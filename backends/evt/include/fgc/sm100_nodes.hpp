// A graph of nodes as CUTLASS's stock visitors, for its SM100 TMA epilogue. It has never run on hardware.
//
// CUTLASS's DAG visitor holds every value in one type. Here that is an unsigned `Word` with the value's bits,
// so CUTLASS only ever widens and narrows integers, and all arithmetic is that of ops.hpp.
#pragma once

#include <algorithm>

#include <cutlass/epilogue/collective/collective_builder.hpp>

#include "groups.hpp"
#include "tile_nodes.hpp"

namespace fgc::sm100 {

namespace fusion = cutlass::epilogue::fusion;
using Rows = cutlass::layout::RowMajor;
template <class T> using Raw = cute::uint_bit_t<width<T>>;

// The ops of a `Node`, beside those of nodes.hpp. `Member` is a view whose last dimension is any batch.
template <class T> struct Accumulator { using Type = T; };
template <class T, auto Member> struct RowVector { using Type = T; };
template <class T, auto Member> struct ColumnVector { using Type = T; };
template <class T, auto Member> struct Matrix { using Type = T; };
template <class T, auto Member, bool Tma> struct StoreMatrix { using Type = void; };
template <class T, auto Member> struct Result { using Type = void; };  // CUTLASS's D, and the last node

// A view's stride in elements. A dimension that it lacks has 0.
template <class T> i64 stride(View const& view, int dimension) {
  return view.strides[dimension] * 8 / cute::sizeof_bits_v<T>;
}

template <class T> auto matrix_stride(View const& view) {
  return cutlass::detail::TagToStrideC_t<Rows>{stride<T>(view, 1), {}, stride<T>(view, 2)};
}

// A stock compute node for a function of one element of each input.
template <class F, class Out, class In> struct Lifted {
  template <class> struct Elementwise {
    template <class... T, int Size> CUTLASS_DEVICE auto operator()(cutlass::Array<T, Size> const&... inputs) const {
      cutlass::Array<Out, Size> results;
#pragma unroll
      for (int i = 0; i < Size; i++) results[i] = Out(F::of(T(inputs[i])...));
      return results;
    }
  };
  using Visitor = fusion::Sm90Compute<Elementwise, Out, In, cutlass::FloatRoundStyle::round_to_nearest>;
};

struct Bits {
  template <class T> FGC_FN uint64_t of(T x) { return to_bits(x); }
};

struct Same {
  template <class Word> FGC_FN Word of(Word x) { return x; }
};

// The bits of node `Root`, given those of the nodes `Leaves`. `Steps` is a `Pass` of the pointwise nodes between them.
template <class Root, class Steps, class... Leaves> struct Function {
  using Type = typename Root::Type;
  template <int Id> using Call = Node<Id, Function, Leaves...>;

  struct Site {
    Values<std::max({Root::id, Leaves::id...}) + 1> held;
    __device__ __forceinline__ auto& values(int = 0) { return held; }
  };

  template <class... Word> FGC_FN uint64_t of(Word... words) {
    Site site;
    (site.held.set(Leaves::id, from_bits<typename Leaves::Type>(words)), ...);
    Steps::visit(site);
    return to_bits(site.held.template get<Type>(Root::id));
  }
};
template <int Id, class F> using Call = typename F::template Call<Id>;

// What a node of nodes.hpp sees of one element.
template <class Arguments> struct PointSite {
  Arguments const& arguments;
  Point at;
  bool within;

  template <int, int> __device__ __forceinline__ int repeats() const { return 0; }
  __device__ __forceinline__ Values<1> values(int = 0) const { return {}; }
  __device__ __forceinline__ bool inside(int, int) const { return within; }
};

// The one visitor that is not stock. It serves ops that need an element's coordinates: positions, and loads
// at any index. It finds them as CUTLASS's auxiliary load does for its predicates.
template <class GraphArguments, class Word, class Op, class... In> struct AtPoint : fusion::Sm90VisitorImpl<> {
  using Arguments = GraphArguments;
  using Params = GraphArguments;
  struct SharedStorage {};

  template <class Problem> static Params to_underlying_arguments(Problem const&, Arguments const& arguments, void*) {
    return arguments;
  }
  template <class... Any> static bool can_implement(Any const&...) { return true; }
  template <class... Any> static size_t get_workspace_size(Any const&...) { return 0; }
  template <class... Any> static cutlass::Status initialize_workspace(Any const&...) { return cutlass::Status::kSuccess; }

  Params const* params;
  CUTLASS_HOST_DEVICE AtPoint() {}
  CUTLASS_HOST_DEVICE AtPoint(Params const& params, SharedStorage const&) : params(&params) {}

  template <class Coordinates> struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    Params const* params;
    Coordinates coordinates;

    CUTLASS_DEVICE Callbacks(Params const* params, Coordinates coordinates) : params(params), coordinates(coordinates) {}

    template <class ElementAccumulator, class... Words, int Size>
    CUTLASS_DEVICE auto visit(cutlass::Array<ElementAccumulator, Size> const&, int fragment, int down, int across,
                              cutlass::Array<Words, Size> const&... inputs) {
      auto subtile = coordinates(cute::_, cute::_, cute::_, down, across);
      Point extent = Arguments::extent(*params);
      cutlass::Array<Word, Size> results;
#pragma unroll
      for (int i = 0; i < Size; i++) {
        auto where = subtile(fragment * Size + i);
        Point at{uint32_t(cute::get<2>(where)), uint32_t(cute::get<0>(where)), uint32_t(cute::get<1>(where))};
        PointSite<Arguments> site{*params, at, at.m < extent.m && at.n < extent.n};
        results[i] = Word(to_bits(Op::template visit<0>(site, from_bits<In>(inputs[i])...)));
      }
      return results;
    }
  };

  template <bool ReferenceSrc, class... Any>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(fusion::ConsumerStoreArgs<Any...> const& given) {
    auto [rows, columns, k, batches] = given.problem_shape_mnkl;
    auto coordinates = fusion::sm90_partition_for_epilogue<ReferenceSrc>(
        cute::make_identity_tensor(cute::make_shape(rows, columns, batches)), given.tile_shape_mnk, given.tile_coord_mnkl,
        given.epi_tile, given.tiled_copy, given.thread_idx);
    return Callbacks<decltype(coordinates)>(params, coordinates);
  }
};

// The `Visitor` for an op whose inputs have the types `In`, and the visitor's `arguments`.
// `Setting` has the graph's `Arguments`, the `Word`, and CUTLASS's `Descriptor` of the epilogue.
template <class Setting, class Op, class... In> struct Stock {
  using Visitor = AtPoint<typename Setting::Arguments, typename Setting::Word, Op, In...>;
  static auto arguments(typename Setting::Arguments const& graph) { return graph; }
};

template <class V> struct NoArguments {
  using Visitor = V;
  template <class Arguments> static typename V::Arguments arguments(Arguments const&) { return {}; }
};

template <class Setting, class T> struct Stock<Setting, Accumulator<T>>
    : NoArguments<fusion::Sm90EVT<typename Lifted<Bits, typename Setting::Word, T>::Visitor, fusion::Sm90AccFetch>> {};

template <class Setting, class Root, class Steps, class... Leaves, class... In>
struct Stock<Setting, Function<Root, Steps, Leaves...>, In...>
    : NoArguments<typename Lifted<Function<Root, Steps, Leaves...>, typename Setting::Word,
                                  typename Setting::Word>::Visitor> {};

template <class Setting, class T, auto Member> struct Stock<Setting, Result<T, Member>, T>
    : NoArguments<typename Lifted<Same, Raw<T>, typename Setting::Word>::Visitor> {};

template <class Setting, class T, auto Member> struct Stock<Setting, Scalar<T, Member>> {
  using Visitor = fusion::Sm90ScalarBroadcast<typename Setting::Word>;
  static typename Visitor::Arguments arguments(typename Setting::Arguments const& graph) {
    return {{typename Setting::Word(graph.*Member)}};
  }
};

template <class Setting, class T, auto Member> struct Stock<Setting, RowVector<T, Member>> {
  using Stride = cute::Stride<cute::_0, cute::_1, i64>;
  using Visitor = fusion::Sm90RowBroadcast<0, typename Setting::Descriptor::TileShape, Raw<T>, Raw<T>, Stride>;
  static typename Visitor::Arguments arguments(typename Setting::Arguments const& graph) {
    return {reinterpret_cast<Raw<T> const*>((graph.*Member).base), 0, Stride{{}, {}, stride<Raw<T>>(graph.*Member, 1)}};
  }
};

template <class Setting, class T, auto Member> struct Stock<Setting, ColumnVector<T, Member>> {
  using Stride = cute::Stride<cute::_1, cute::_0, i64>;
  using Visitor = fusion::Sm90ColBroadcast<0, typename Setting::Descriptor::TileShape, Raw<T>, Raw<T>, Stride>;
  static typename Visitor::Arguments arguments(typename Setting::Arguments const& graph) {
    return {reinterpret_cast<Raw<T> const*>((graph.*Member).base), 0, Stride{{}, {}, stride<Raw<T>>(graph.*Member, 1)}};
  }
};

template <class Setting, class T, auto Member> struct Stock<Setting, Matrix<T, Member>> {
  using D = cutlass::epilogue::collective::detail::Sm100AuxLoadDescriptor<typename Setting::Descriptor, Rows, Raw<T>>;
  using Visitor = fusion::Sm90AuxLoad<D::Stages, typename D::EpilogueTile, Raw<T>, typename D::Stride,
                                      typename D::SmemLayoutAtom, typename D::CopyOpS2R>;
  static typename Visitor::Arguments arguments(typename Setting::Arguments const& graph) {
    return {reinterpret_cast<Raw<T> const*>((graph.*Member).base), 0, matrix_stride<Raw<T>>(graph.*Member)};
  }
};

// With no stages, CUTLASS stores from registers.
template <class Setting, class T, auto Member, bool Tma> struct Stock<Setting, StoreMatrix<T, Member, Tma>, T> {
  using D = cutlass::epilogue::collective::detail::Sm100AuxStoreDescriptor<typename Setting::Descriptor, Rows, Raw<T>>;
  using Visitor = fusion::Sm90AuxStore<Tma ? D::Stages : 0, typename D::EpilogueTile, Raw<T>,
                                       cutlass::FloatRoundStyle::round_to_nearest, typename D::Stride,
                                       typename D::SmemLayoutAtom, typename D::CopyOpR2S>;
  static typename Visitor::Arguments arguments(typename Setting::Arguments const& graph) {
    return {reinterpret_cast<Raw<T>*>((graph.*Member).base), matrix_stride<Raw<T>>(graph.*Member)};
  }
};

// Where the node with this number stands in a list.
template <int Id, class... Nodes> inline constexpr int place = (0 + ... + (Nodes::id < Id));

template <class N> struct Parts;
template <int Id, class Op, int... Ids, class... In> struct Parts<Vertex<Id, Op, Edge<Ids, In>...>> {
  template <class... Nodes> using Edges = cute::seq<place<Ids, Nodes...>...>;
  template <class Setting> using Of = Stock<Setting, Op, In...>;
};

template <class Op> struct Destination;
template <class T, auto Member> struct Destination<Result<T, Member>> {
  using Element = Raw<T>;
  static constexpr auto view = Member;
};

// CUTLASS's DAG visitor needs three nodes. Two are the accumulator and the result, which make a tree.
template <class Word, class Edges, class... Visitors> struct Joined {
  using Visitor = fusion::Sm90TopologicalVisitor<Word, Edges, Visitors...>;
};
template <class Word, class Edges, class First, class Last> struct Joined<Word, Edges, First, Last> {
  using Visitor = fusion::Sm90EVT<Last, First>;
};

// `Nodes` are in the order of their numbers, and end with the `Result`.
template <class GraphArguments, class... Nodes> struct Graph {
  using Arguments = GraphArguments;
  using D = Destination<typename decltype((Nodes{}, ...))::Op>;
  using Word = std::conditional_t<(is<typename Nodes::Type, i64> || ...), uint64_t, uint32_t>;

  template <class EpilogueDescriptor> struct In {
    using Arguments = GraphArguments;
    using Word = Graph::Word;
    using Descriptor = EpilogueDescriptor;
  };
  template <class Descriptor, class N> using StockOf = typename Parts<N>::template Of<In<Descriptor>>;

  template <class N> using EdgesOf = typename Parts<N>::template Edges<Nodes...>;

  template <class Descriptor> using Visitor = typename Joined<
      Word, cute::tuple<EdgesOf<Nodes>...>, typename StockOf<Descriptor, Nodes>::Visitor...>::Visitor;

  template <class Descriptor> static typename Visitor<Descriptor>::Arguments arguments(Arguments const& graph) {
    return {StockOf<Descriptor, Nodes>::arguments(graph)...};
  }
};

}  // namespace fgc::sm100
