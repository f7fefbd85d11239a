// The nodes that depend on how wgmma lays a tile out in registers: the accumulator, contraction and
// expansion, and reductions over groups of rows and columns.
//
// A thread holds two adjacent columns of every eight, in rows r and r + 8 of each 64-row MMA. Its
// elements are numbered in that order: column pair, row, eight columns, MMA.
#pragma once

#include "nodes.hpp"

namespace fgc {

// The coordinates of a point: batch, row, column and k, the numbers of its tile, and its group of rows.
struct Point {
  uint32_t b = 0, m = 0, n = 0, k = 0, tm = 0, tn = 0, g = 0, group_end = ~0u;

  // The problem's extents, with the rows cut short where the group ends.
  template <class Arguments> __device__ __forceinline__ Point limits(Arguments const& arguments) const {
    Point extent = Arguments::extent(arguments);
    extent.m = min(extent.m, group_end);
    return extent;
  }
};

// Part `Part` of columns that come as `Parts` alternating runs of `Length`.
template <int Parts, int Length, int Part> struct Split {
  __host__ __device__ static constexpr int source(int column) {
    return (column / Length * Parts + Part) * Length + column % Length;
  }
};

// The GEMM's columns from `First` on. Where splits put a column in another lane, it is shuffled over.
template <class T, int First, class... Splits> struct Accumulator {
  using Type = T;

  FGC_FN int source(int column) {
    ((column = Splits::source(column)), ...);
    return First + column;
  }

  template <int, class Site> FGC_FN T visit(Site& site) {
    bool own = true;
#pragma unroll
    for (int lane = 0; lane < 4; lane++) own &= source(site.column + 2 * lane) == source(site.column) + 2 * lane;
    if (own && source(site.column) % 8 < 2) return site.accumulator(source(site.column));
    int holder = source(site.column + site.thread % 4 * 2) % 8 / 2;
    T value = 0;
#pragma unroll
    for (int lane = 0; lane < 4; lane++) {
      T offered = __shfl_sync(~0u, site.accumulator(source(site.column + 2 * lane)), holder, 4);
      if (site.thread % 4 == lane) value = offered;
    }
    return value;
  }
};

// The address of this thread's pair of columns, in a view with `Count` values to a column. The view is linear
// over `Rows` rows by `Span` columns, so most addresses are a constant away from another.
template <class T, auto Member, class Where, int Span, int Count, int Rows = 16, class Site>
FGC_FN char* pair_address(Site const& site) {
  View const& view = site.arguments.*Member;
  auto at = site.at;
  at.m -= site.row % Rows, at.n -= site.column % Span;
  char* row = address_of<T>(view, Where::of(site.arguments, at)) + site.row % Rows * view.strides[1];
  return row + site.column % Span / 2 * Run<T, 2 * Count>::bytes;
}

// A full-size input with `Count` interleaved values to a column. It also fills the `Count - 1` nodes after it.
template <class T, auto Member, class Where, int Span, int Count, int Rows = 16> struct LoadTile {
  using Type = T;

  template <int Id, class Site> FGC_FN T visit(Site& site) {
    if (site.column % 2 == 0) {
      char const* address = pair_address<T, Member, Where, Span, Count, Rows>(site);
      Run<T, 2 * Count> pair;
      Run<T, Count> last;
      pair.load(site.inside(1, 1, 1), address);
      if constexpr (Site::ragged) last.load(site.inside(1, 1) && !site.inside(1, 1, 1), address);
#pragma unroll
      for (int i = 0; i < Count; i++) {
        site.values().set(Id + i, from_bits<T>(to_bits(pair.get(i)) | to_bits(last.get(i))));
        site.values(1).set(Id + i, pair.get(Count + i));
      }
    }
    return site.values().template get<T>(Id);
  }
};

template <int Id, class T, auto Member, class Where, int Span, int Count, int Rows>
inline constexpr int fetched_bits<Vertex<Id, LoadTile<T, Member, Where, Span, Count, Rows>>> = Count * width<T>;

// Asks L2 for the whole tile of each `LoadTile` in a step, so that its loads do not each wait for memory.
template <class Shape, class Step> struct Prefetch {
  template <class... Any> FGC_FN void of(Any const&...) {}
};

template <class Shape, class... Nodes> struct Prefetch<Shape, Pass<Nodes...>> {
  template <class... Any> FGC_FN void of(Any const&... any) { (Prefetch<Shape, Nodes>::of(any...), ...); }
};

template <class Shape, int Id, class T, auto Member, class Where, int Span, int Count, int Rows>
struct Prefetch<Shape, Vertex<Id, LoadTile<T, Member, Where, Span, Count, Rows>>> {
  template <class Arguments> FGC_FN void of(Arguments const& arguments, Point tile, int thread, int threads) {
    constexpr int step = std::gcd(512 / std::gcd(Count * width<T>, 512), Span), across = Shape::width / step;
    Point extent = tile.limits(arguments), at = tile;
#pragma unroll 1
    for (uint32_t i = thread; i < Shape::m * across; i += threads) {
      at.m = tile.m + i / across, at.n = tile.n + i % across * step;
      if (at.m < extent.m && at.n < extent.n)
        asm volatile("prefetch.global.L2 [%0];" :: "l"(address_of<T>(arguments.*Member, Where::of(arguments, at))));
    }
  }
};

// A `LoadTile` whose columns repeat along the row. The tiles of a band keep it in L2, so it is not prefetched.
template <class T, auto Member, class Where, int Span, int Count, int Rows = 16> struct LoadTable {
  using Type = T;
  template <int Id, class Site> FGC_FN T visit(Site& site) {
    return LoadTile<T, Member, Where, Span, Count, Rows>::template visit<Id>(site);
  }
};

template <int Id, class T, auto Member, class Where, int Span, int Count, int Rows>
inline constexpr int fetched_bits<Vertex<Id, LoadTable<T, Member, Where, Span, Count, Rows>>> = Count * width<T>;

// A further value of a `LoadTile` or a `LoadTable`.
template <class T> struct Interleaved {
  using Type = T;
  template <int Id, class Site> FGC_FN T visit(Site& site) { return site.values().template get<T>(Id); }
};

// A full-size output whose inputs are interleaved along a row.
template <class T, auto Member, class Where, int Span> struct StoreTile {
  using Type = void;

  template <class Site, class... Edges> FGC_FN void visit(Site& site, Edges...) {
    if (site.column % 2 == 0) return;
    constexpr int count = sizeof...(Edges), ids[] = {Edges::id...};
    Run<T, 2 * count> pair;
    Run<T, count> last;
#pragma unroll
    for (int i = 0; i < count; i++) {
      pair.put(i, site.values(-1).template get<T>(ids[i]));
      last.put(i, site.values(-1).template get<T>(ids[i]));
      pair.put(count + i, site.values().template get<T>(ids[i]));
    }
    char* address = pair_address<T, Member, Where, Span, count>(site);
    pair.store(site.inside(1, 1), address);
    if constexpr (Site::ragged) last.store(site.inside(1, 1, -1) && !site.inside(1, 1), address);
  }
};

// The output that CUTLASS's epilogue stores as D.
struct Output {
  using Type = void;
  template <class Site, class Edge> FGC_FN void visit(Site& site, Edge) { site.output(to_bits(Edge::from(site.values()))); }
};

// One axis of a reduction: groups of `Size`, of which every `Step`th counts. A `Masked` group can pass the
// problem's edge.
template <int Size, int Step = 1, bool Masked = false> struct Group {
  static constexpr int size = Size, step = Step;
  static constexpr bool masked = Masked;
};

// Gives every point its group's result, combined in a fixed order. `Feed` feeds it in the sweep before.
//
// A warp first reduces cells of `rows` by `columns`. If a group has several, they meet in a table that
// starts `Offset` bytes into the graph's shared memory. With `Shared`, a group of one cell does too.
template <class T, class Combine, class Rows, class Columns, int Offset = 0, bool Shared = false> struct Reduce {
  using Type = T;
  static constexpr int rows = std::gcd(Rows::size, 16);
  static constexpr int columns = Columns::size % 8 ? std::gcd(Columns::size, 8) : Columns::size;
  static constexpr bool shared = Shared || rows < Rows::size || columns < Columns::size;

  // How many of the thread's elements before this one its cell begins.
  template <class Site> FGC_FN int into_cell(Site const& site) {
    int pair = columns > 1 ? site.column % 2 : 0, lower = rows == 16 ? site.row % 16 / 4 : 0;
    return pair + lower + (columns >= 8 ? site.column % columns / 8 * 4 : 0);
  }

  template <class Site> FGC_FN T* cell(Site const& site, int row, int column) {
    return reinterpret_cast<T*>(site.shared + Offset) + row / rows * (Site::width / columns) + column / columns;
  }

  template <int Id, class Site> FGC_FN void accumulate(Site& site, T value) {
    bool counts = site.inside(Rows::masked, Columns::masked) && site.leads(Rows::step, Columns::step);
    auto& first = site.values(-into_cell(site));
    T total = into_cell(site) ? first.template get<T>(Id) : ops::identity<Combine, T>();
    T combined = into_cell(site) ? T(Combine::of(total, value)) : value;
    first.set(Id, counts ? combined : total);
  }

  template <int Id, class Site> FGC_FN void close(Site& site) {
    if (into_cell(site)) return;
    constexpr int lanes = (columns >= 8 ? 3 : columns / 4) | (rows >= 8 ? 7 : rows - 1) << 2;
    T total = site.values().template get<T>(Id);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      if (lanes & distance) total = Combine::of(total, T(__shfl_xor_sync(~0u, total, distance)));
    site.values().set(Id, total);
    if (shared && !(site.thread & lanes)) *cell(site, site.tile_row(), site.tile_column()) = total;
  }

  template <int Id, class Site> FGC_FN T visit(Site& site) {
    if (!shared || into_cell(site)) return site.values(-into_cell(site)).template get<T>(Id);
    T const* first = cell(site, site.tile_row() / Rows::size * Rows::size, site.tile_column() / Columns::size * Columns::size);
    T total = *first;
#pragma unroll
    for (int i = 1; i < Rows::size / rows * (Columns::size / columns); i++) {
      constexpr int across = Columns::size / columns;
      total = Combine::of(total, first[i / across * (Site::width / columns) + i % across]);
    }
    return total;
  }
};

// Feeds the value of `Input` to the reduction node `Target`.
template <class Target, class Input> struct Feed {
  static constexpr bool shared = Target::Op::shared;

  template <class Site> FGC_FN void visit(Site& site) {
    Target::Op::template accumulate<Target::id>(site, site.values().template get<typename Target::Type>(Input::id));
  }

  template <class Site> FGC_FN void close(Site& site) { Target::Op::template close<Target::id>(site); }
};

}  // namespace fgc
