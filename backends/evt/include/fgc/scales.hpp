// fp8 promotion: adds each k-tile's partial result to f32 accumulators, times any block scales.
#pragma once

#include <cute/tensor.hpp>

#include "tile_nodes.hpp"

namespace fgc {

// A segment's scales: one for each `Block` rows of A or columns of B, by `BlockK` along K. `Where` gives its index
// from the numbers of a block. `Span` gives the segment's first row or column, and how many the operand has.
// A `Stacked` part may start anywhere in a block.
template <class T, auto Member, class Where, int Block, int BlockK, class Span, bool Stacked = false> struct Scales {
  static constexpr int block = Block;
  static constexpr bool stacked = Stacked;

  template <class Arguments> FGC_FN uint32_t first(Arguments const& arguments, Point tile) {
    return Span::of(arguments, tile).along[0];
  }

  // The scale at `tile.k`, `offset` rows or columns after the first. What lies outside the operand is finite.
  template <class Arguments> FGC_FN f32 read(Arguments const& arguments, Point tile, uint32_t offset) {
    uint32_t position = first(arguments, tile) + offset, count = Span::of(arguments, tile).along[1];
    Point blocks = tile;
    blocks.m = blocks.n = position / Block, blocks.k = tile.k / BlockK;
    bool exists = position < count && tile.k < Arguments::extent(arguments).k;
    return widen(element_of<T>(arguments.*Member, Where::of(arguments, blocks), exists));
  }
};

struct Unscaled {
  FGC_FN void advance() {}

  template <class Accumulators> FGC_FN void add(Accumulators& accumulators, Accumulators const& partial) {
#pragma unroll
    for (int i = 0; i < cute::size(accumulators); i++) accumulators(i) += partial(i);
  }
};

// Scales for one thread of one tile. Those of its rows are read a k-tile early. So are those of the columns
// `ByRun`, where runs of them share one. Otherwise each column's is read when it is needed.
template <class Tree, int TileK, bool ByRun, class A, class... B> struct Scaler {
  using Arguments = typename Tree::Arguments;
  using Shape = typename Tree::Shape;
  static constexpr int width = Shape::n / sizeof...(B), rows = 2 * Shape::m / Shape::mma_rows;
  static constexpr int block = (B::Scaling::block | ...), step = (B::step | ...);  // the same in every segment
  static constexpr bool has_runs = block % step == 0 && std::gcd(block / step, width) % 8 == 0;
  static constexpr int run = has_runs ? std::gcd(block / step, width) : width;

  // Whether no run of this tile crosses from one block to another.
  FGC_FN bool serves(Arguments const& arguments, Point tile) {
    return has_runs && ((!B::Scaling::stacked || B::Scaling::first(arguments, tile) % (run * step) < step) && ...);
  }

  struct KTileScales { f32 down[rows], across[Shape::n / run]; };
  Arguments const& arguments;
  Point tile;
  uint32_t thread;
  KTileScales now, next;

  __device__ __forceinline__ Scaler(Arguments const& arguments, Point first, int thread)
      : arguments(arguments), tile(first), thread(thread), next(fetch(first)) {
    tile.k -= TileK;
  }

  // The scale of the tile's column `column + later`. The first is a constant, and picks the segment.
  __device__ __forceinline__ f32 of_column(Point at, int column, uint32_t later = 0) const {
    int segment = 0;
    f32 scale = 0;
    ((scale = segment++ == column / width ? B::Scaling::read(arguments, at, (column % width + later) * step) : scale), ...);
    return scale;
  }

  __device__ __forceinline__ KTileScales fetch(Point at) const {
    KTileScales scales{};
#pragma unroll
    for (int i = 0; i < rows; i++)
      scales.down[i] =
          A::Scaling::read(arguments, at, thread / 32 * 16 + thread % 32 / 4 + i / 2 * Shape::mma_rows + i % 2 * 8);
    if constexpr (ByRun) {
#pragma unroll
      for (int i = 0; i < Shape::n / run; i++) scales.across[i] = of_column(at, i * run);
    }
    return scales;
  }

  // Moves to the k-tile that is being multiplied.
  __device__ __forceinline__ void advance() {
    tile.k += TileK;
    Point after = tile;
    after.k += TileK;
    now = next, next = fetch(after);
  }

  template <class Accumulators>
  __device__ __forceinline__ void add(Accumulators& accumulators, Accumulators const& partial) const {
    constexpr int atom = decltype(cute::size<0>(accumulators))::value;
#pragma unroll
    for (int own = 0; own < Shape::n / 4; own++) {
      int column = own / 2 * 8 + own % 2;
      f32 across = ByRun ? now.across[column / run] : of_column(tile, column, thread % 4 * 2);
#pragma unroll
      for (int row = 0; row < rows; row++) {
        int element = own / 2 * 4 + row % 2 * 2 + own % 2;
        f32& accumulator = accumulators(element % atom, row / 2, element / atom);
        accumulator = fmaf(partial(element % atom, row / 2, element / atom), now.down[row] * across, accumulator);
      }
    }
  }
};

}  // namespace fgc
