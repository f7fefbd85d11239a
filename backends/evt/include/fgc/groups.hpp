// Groups of rows whose ends are read on the device, and the nodes that give a row's group.
//
// An end counts as the greatest end so far, and as at most the number of rows, so any values are safe.
#pragma once

#include "memory.hpp"

namespace fgc {

// Rows `start` to `end`. The groups before it have `before` bands of rows.
struct RowGroup { uint32_t number, start, end, before; };

// A vector of `Count` ends.
template <auto Member, class Count> struct Ends {
  template <class Arguments> FGC_FN int count(Arguments const& arguments) { return Count::of(arguments, {}).along[0]; }

  template <class Arguments> FGC_FN i32 read(Arguments const& arguments, int group) {
    return element_of<i32>(arguments.*Member, Index<1>{{group}}, group < count(arguments));
  }

  // The group that has this band of `Span` rows, or else the rows past the last. A warp tries 32 groups at a time.
  template <int Span, class Arguments> FGC_FN RowGroup find(Arguments const& arguments, uint32_t rows, uint32_t band) {
    int lane = threadIdx.x % 32;
    uint32_t position = 0, before = 0;
#pragma unroll 1
    for (int first = 0; first < count(arguments); first += 32) {
      uint32_t end = max(min(read(arguments, first + lane), int(rows)), int(position));
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) end = max(end, __shfl_up_sync(~0u, end, distance));
      uint32_t below = __shfl_up_sync(~0u, end, 1), start = lane ? below : position;
      uint32_t bands = (end - start + Span - 1) / Span, after = bands;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) after += __shfl_up_sync(~0u, after, distance) * (lane >= distance);
      after += before;
      if (int holder = __popc(__ballot_sync(~0u, after <= band)); holder < 32)
        return {uint32_t(first + holder), __shfl_sync(~0u, start, holder), __shfl_sync(~0u, end, holder),
                __shfl_sync(~0u, after - bands, holder)};
      position = __shfl_sync(~0u, end, 31), before = __shfl_sync(~0u, after, 31);
    }
    return {uint32_t(count(arguments)), position, rows, before};
  }
};

// The first group whose end lies past the input, or else the last. `M` rows and `N` columns share the input.
template <class GroupEnds, int M, int N> struct GroupOf {
  using Type = i32;

  template <int Id, class Site> FGC_FN i32 visit(Site& site, i64 row) {
    if (int back = site.template repeats<M, N>()) return site.values(-back).template get<i32>(Id);
    int group = 0;
#pragma unroll 1
    while (group + 1 < GroupEnds::count(site.arguments) && GroupEnds::read(site.arguments, group) <= row) group++;
    return group;
  }
};

// The row's group among those of the kernel's grouped GEMM, which its tile knows.
struct OwnGroup {
  using Type = i32;
  template <int, class Site> FGC_FN i32 visit(Site& site) { return site.at.g; }
};

}  // namespace fgc
