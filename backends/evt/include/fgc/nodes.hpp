// The nodes of a visitor graph. Each says what one point of a kernel's domain computes.
//
// A node is visited at a `site`, which the kernel supplies. It has the `arguments`, the coordinates `at`,
// the `values` of the earlier nodes there, and says what lies `inside` the problem. In a node's
// parameters, `Where::of(arguments, at, computed indices...)` gives an index, and `M` and `N` are the rows
// and columns that share an element, or 0 for all.
#pragma once

#include <utility>

#include "memory.hpp"
#include "ops.hpp"

namespace fgc {

// A value for each node. Only constants ever index it, so it lives in registers.
template <int Count> struct Values {
  uint32_t low[Count], high[Count];

  __device__ __forceinline__ Values() {}

  template <class T> __device__ __forceinline__ T get(int id) const {
    return from_bits<T>(is<T, i64> ? uint64_t(high[id]) << 32 | low[id] : low[id]);
  }

  template <class T> __device__ __forceinline__ void set(int id, T value) {
    low[id] = to_bits(value);
    if constexpr (is<T, i64>) high[id] = to_bits(value) >> 32;
  }
};

template <int Id, class T> struct Edge {
  static constexpr int id = Id;
  template <class V> FGC_FN T from(V const& values) { return values.template get<T>(Id); }
};

template <int Id, class Operation, class... Edges> struct Vertex {
  static constexpr int id = Id;
  using Op = Operation;
  using Type = typename Op::Type;

  template <class Site> FGC_FN void visit(Site& site) {
    if constexpr (std::is_void_v<Type>) Op::visit(site, Edges{}...);
    else site.values().set(Id, Type(Op::template visit<Id>(site, Edges::from(site.values())...)));
  }
};

// Node number `Id`, which applies `Op` to the values of earlier nodes. A value may feed any number of nodes.
template <int Id, class Op, class... Inputs>
using Node = Vertex<Id, Op, Edge<Inputs::id, typename Inputs::Type>...>;

// The bits that a node reads from memory at each point, if it needs no other node first.
template <class N> inline constexpr int fetched_bits = 0;

// One sweep: nodes that are visited together, in order.
// To overlap loads, `fetch` several points and then `compute` them.
template <class... Nodes> struct Pass {
  static constexpr int bits = (0 + ... + fetched_bits<Nodes>);
  template <class Site> FGC_FN void visit(Site& site) { (Nodes::visit(site), ...); }
  template <class Site> FGC_FN void fetch(Site& site) { (visit_if<Nodes, fetched_bits<Nodes> != 0>(site), ...); }
  template <class Site> FGC_FN void compute(Site& site) { (visit_if<Nodes, fetched_bits<Nodes> == 0>(site), ...); }

  template <class N, bool Wanted, class Site> FGC_FN void visit_if(Site& site) {
    if constexpr (Wanted) N::visit(site);
  }
};

template <class T, class Function> struct Compute {
  using Type = T;
  template <int, class Site, class... In> FGC_FN T visit(Site&, In... inputs) { return Function::of(inputs...); }
};

template <class T, uint64_t Bits> struct Constant {
  using Type = T;
  template <int, class Site> FGC_FN T visit(Site&) { return from_bits<T>(Bits); }
};

// A scalar from the host. Its argument holds its bits.
template <class T, auto Member> struct Scalar {
  using Type = T;
  template <int, class Site> FGC_FN T visit(Site& site) { return from_bits<T>(site.arguments.*Member); }
};

template <class Where> struct Position {
  using Type = i64;
  template <int, class Site> FGC_FN i64 visit(Site& site) { return Where::of(site.arguments, site.at).along[0]; }
};

// Any element of any tensor: a scalar, a vector along any axis, a batch's value, or a gathered one.
template <class T, auto Member, class Where, int M, int N> struct Load {
  using Type = T;

  template <int Id, class Site, class... In> FGC_FN T visit(Site& site, In... computed) {
    if (int back = sizeof...(In) ? 0 : site.template repeats<M, N>()) return site.values(-back).template get<T>(Id);
    return element_of<T>(site.arguments.*Member, Where::of(site.arguments, site.at, computed...), site.inside(M, N));
  }
};

template <int Id, class T, auto Member, class Where, int M, int N>
inline constexpr int fetched_bits<Vertex<Id, Load<T, Member, Where, M, N>>> = M == 1 && N == 1 ? 32 : 16;

// Writes its first `Count` inputs to consecutive elements. Any further inputs are computed indices.
template <class T, auto Member, class Where, int M, int N, int Count = 1> struct Store {
  using Type = void;
  static constexpr int together = width<T> == 4 ? 2 : 1;

  template <class Site, class... Edges> FGC_FN void visit(Site& site, Edges...) {
    constexpr int ids[] = {Edges::id...};
    if constexpr (Count % together) {  // a lone 4-bit value shares its byte with the last column's
      if (site.column % 2 == 0) return;
      Run<T, 2> run;
      run.put(0, site.values(-1).template get<T>(ids[0]));
      run.put(1, site.values().template get<T>(ids[0]));
      run.store(site.writes(M, N), address_of<T>(site.arguments.*Member, Where::of(site.arguments, site.at)));
    } else if (site.may_write(M, N)) {
      auto index = locate(site, std::make_integer_sequence<int, sizeof...(Edges) - Count>{}, ids + Count);
#pragma unroll
      for (int i = 0; i < Count; i += together) {
        Run<T, together> run;
#pragma unroll
        for (int j = 0; j < together; j++) run.put(j, site.values().template get<T>(ids[i + j]));
        run.store(site.writes(M, N) && index.valid, address_of<T>(site.arguments.*Member, index, i));
      }
    }
  }

  template <class Site, int... I> FGC_FN auto locate(Site& site, std::integer_sequence<int, I...>, int const* ids) {
    return Where::of(site.arguments, site.at, site.values().template get<i64>(ids[I])...);
  }
};

}  // namespace fgc
