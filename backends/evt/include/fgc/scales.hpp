// Adds each stage's fp8 product to f32 sums, times its blocks' scales if it has them.
#pragma once

#include <cute/tensor.hpp>

#include "tile_nodes.hpp"

namespace fgc {

// A segment's scales: one for each `Block` rows of A or columns of B, by `Depth` along K. `Where` gives its index
// from the numbers of a block. `Span` gives the segment's first row or column, and how many the operand has.
// A `Stacked` part may start anywhere in a block.
template <class T, auto Member, class Where, int Block, int Depth, class Span, bool Stacked = false> struct Scales {
  static constexpr int block = Block;
  static constexpr bool stacked = Stacked;

  template <class Arguments> FGC_FN uint32_t first(Arguments const& arguments, Point tile) {
    return Span::of(arguments, tile).along[0];
  }

  // The scale at `tile.k`, `offset` rows or columns after the first. What lies outside the operand is finite.
  template <class Arguments> FGC_FN f32 read(Arguments const& arguments, Point tile, uint32_t offset) {
    uint32_t position = first(arguments, tile) + offset, count = Span::of(arguments, tile).along[1];
    Point blocks = tile;
    blocks.m = blocks.n = position / Block, blocks.k = tile.k / Depth;
    bool exists = position < count && tile.k < Arguments::extent(arguments).k;
    return widen(element_of<T>(arguments.*Member, Where::of(arguments, blocks), exists));
  }
};

struct Unscaled {
  FGC_FN void advance() {}

  template <class Sums> FGC_FN void add(Sums& sums, Sums const& product) {
#pragma unroll
    for (int i = 0; i < cute::size(sums); i++) sums(i) += product(i);
  }
};

// Scales for one thread of one tile. Those of its rows are read a stage early. So are those of the columns
// `ByRun`, where runs of them share one. Otherwise each column's is read when it is needed.
template <class Tree, int Depth, bool ByRun, class A, class... B> struct Scaler {
  using Arguments = typename Tree::Arguments;
  using Shape = typename Tree::Shape;
  static constexpr int width = Shape::n / sizeof...(B), rows = 2 * Shape::m / Shape::block_rows;
  static constexpr int block = (B::Scaling::block | ...), step = (B::step | ...);  // the same in every segment
  static constexpr bool has_runs = block % step == 0 && std::gcd(block / step, width) % 8 == 0;
  static constexpr int run = has_runs ? std::gcd(block / step, width) : width;

  // Whether no run of this tile crosses from one block to another.
  FGC_FN bool serves(Arguments const& arguments, Point tile) {
    return has_runs && ((!B::Scaling::stacked || B::Scaling::first(arguments, tile) % (run * step) < step) && ...);
  }

  struct Stage { f32 down[rows], across[Shape::n / run]; };
  Arguments const& arguments;
  Point tile;
  uint32_t thread;
  Stage now, next;

  __device__ __forceinline__ Scaler(Arguments const& arguments, Point first, int thread)
      : arguments(arguments), tile(first), thread(thread), next(fetch(first)) {
    tile.k -= Depth;
  }

  // The scale of the tile's column `column + later`. The first is a constant, and picks the segment.
  __device__ __forceinline__ f32 of_column(Point at, int column, uint32_t later = 0) const {
    int segment = 0;
    f32 scale = 0;
    ((scale = segment++ == column / width ? B::Scaling::read(arguments, at, (column % width + later) * step) : scale), ...);
    return scale;
  }

  __device__ __forceinline__ Stage fetch(Point at) const {
    Stage stage{};
#pragma unroll
    for (int i = 0; i < rows; i++)
      stage.down[i] = A::Scaling::read(arguments, at, thread / 32 * 16 + thread % 32 / 4 + i / 2 * Shape::block_rows + i % 2 * 8);
    if constexpr (ByRun) {
#pragma unroll
      for (int i = 0; i < Shape::n / run; i++) stage.across[i] = of_column(at, i * run);
    }
    return stage;
  }

  // Moves to the stage that is being multiplied.
  __device__ __forceinline__ void advance() {
    tile.k += Depth;
    Point after = tile;
    after.k += Depth;
    now = next, next = fetch(after);
  }

  template <class Sums> __device__ __forceinline__ void add(Sums& sums, Sums const& product) const {
    constexpr int atom = decltype(cute::size<0>(sums))::value;
#pragma unroll
    for (int own = 0; own < Shape::n / 4; own++) {
      int column = own / 2 * 8 + own % 2;
      f32 across = ByRun ? now.across[column / run] : of_column(tile, column, thread % 4 * 2);
#pragma unroll
      for (int row = 0; row < rows; row++) {
        int element = own / 2 * 4 + row % 2 * 2 + own % 2;
        f32& sum = sums(element % atom, row / 2, element / atom);
        sum = fmaf(product(element % atom, row / 2, element / atom), now.down[row] * across, sum);
      }
    }
  }
};

}  // namespace fgc
