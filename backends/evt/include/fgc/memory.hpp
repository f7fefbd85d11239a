// Tensors in global memory, and predicated accesses to them.
#pragma once

#include <numeric>

#include "elements.hpp"

namespace fgc {

// A tensor with any strides, in elements. A 4-bit tensor's strides count bytes.
template <int Rank> struct Tensor {
  char* base;
  int64_t strides[Rank];
};
template <> struct Tensor<0> { char* base; };

// A tensor whose first dimension is contiguous. Its address and strides, in bytes, are multiples of 16.
struct View {
  char* base;
  uint64_t sizes[5], strides[5];
  uint64_t unused[5];  // the host leaves the room of a tensor map for each view
};

template <int Rank> struct Index {
  int64_t along[Rank ? Rank : 1];
  bool valid = true;
};

// Fills `Bytes` of `words` where `condition` holds. The load is free to move, so that it can start early.
template <int Bytes> FGC_FN void load_if(bool condition, char const* address, uint32_t* words) {
#define FGC_LOAD(access, p, a, ...) \
  asm("{ .reg .pred p; setp.ne.b32 p, " p ", 0; @p ld.global.nc." access ", [" a "]; }" \
      : __VA_ARGS__ : "r"(int(condition)), "l"(address))
  if constexpr (Bytes == 1) FGC_LOAD("u8 %0", "%1", "%2", "+r"(words[0]));
  else if constexpr (Bytes == 2) FGC_LOAD("u16 %0", "%1", "%2", "+r"(words[0]));
  else if constexpr (Bytes == 4) FGC_LOAD("u32 %0", "%1", "%2", "+r"(words[0]));
  else if constexpr (Bytes == 8) FGC_LOAD("v2.u32 {%0, %1}", "%2", "%3", "+r"(words[0]), "+r"(words[1]));
  else FGC_LOAD("v4.u32 {%0, %1, %2, %3}", "%4", "%5", "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]));
#undef FGC_LOAD
}

template <int Bytes> FGC_FN void store_if(bool condition, char* address, uint32_t const* words) {
#define FGC_STORE(access, values, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." access " [%1], " values "; }" \
               :: "r"(int(condition)), "l"(address), __VA_ARGS__)
  if constexpr (Bytes == 1) FGC_STORE("u8", "%2", "r"(words[0]));
  else if constexpr (Bytes == 2) FGC_STORE("u16", "%2", "r"(words[0]));
  else if constexpr (Bytes == 4) FGC_STORE("u32", "%2", "r"(words[0]));
  else if constexpr (Bytes == 8) FGC_STORE("v2.u32", "{%2, %3}", "r"(words[0]), "r"(words[1]));
  else FGC_STORE("v4.u32", "{%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
#undef FGC_STORE
}

// `Count` consecutive elements, moved in the widest accesses that an address which is a multiple of
// their size, or of 16, allows.
template <class T, int Count> struct Run {
  static constexpr int bytes = (Count * width<T> + 7) / 8, piece = std::gcd(bytes, 16);
  static constexpr int used = piece < 4 ? 8 * piece : 32;  // the bits that a word holds
  uint32_t words[8 * bytes / used] = {};

  __device__ __forceinline__ T get(int i) const {
    int bit = i * width<T>;
    if constexpr (is<T, i64>) return uint64_t(words[2 * i + 1]) << 32 | words[2 * i];
    else return from_bits<T>(words[bit / used] >> bit % used & ~0u >> (32 - width<T>));
  }

  __device__ __forceinline__ void put(int i, T value) {
    int bit = i * width<T>;
    words[bit / used] |= uint32_t(to_bits(value)) << bit % used;
    if constexpr (is<T, i64>) words[2 * i + 1] = to_bits(value) >> 32;
  }

  __device__ __forceinline__ void load(bool condition, char const* address) {
#pragma unroll
    for (int i = 0; i < bytes; i += piece) load_if<piece>(condition, address + i, words + 8 * i / used);
  }

  __device__ __forceinline__ void store(bool condition, char* address) const {
#pragma unroll
    for (int i = 0; i < bytes; i += piece) store_if<piece>(condition, address + i, words + 8 * i / used);
  }
};

// The address of the element `later` places after `index` along the last axis.
template <class T, int Rank> FGC_FN char* address_of(Tensor<Rank> const& tensor, Index<Rank> index, int later = 0) {
  int64_t offset = 0;
  if constexpr (Rank > 0) {
    index.along[Rank - 1] = (index.along[Rank - 1] + later) >> (width<T> == 4);
#pragma unroll
    for (int axis = 0; axis < Rank; axis++) offset += index.along[axis] * tensor.strides[axis];
  }
  return tensor.base + offset * Run<T, 1>::bytes;
}

template <class T, int Rank> FGC_FN char* address_of(View const& view, Index<Rank> index) {
  uint64_t offset = (uint64_t(index.along[0]) >> (width<T> == 4)) * Run<T, 1>::bytes;
#pragma unroll
  for (int axis = 1; axis < Rank; axis++) offset += index.along[axis] * view.strides[axis];
  return view.base + offset;
}

// One element, or zero bits where `condition` does not hold.
template <class T, int Rank> FGC_FN T element_of(Tensor<Rank> const& tensor, Index<Rank> index, bool condition) {
  Run<T, 1> run;
  run.load(condition && index.valid, address_of<T>(tensor, index));
  if constexpr (width<T> == 4) run.words[0] >>= 4 * (index.along[Rank ? Rank - 1 : 0] & 1);
  return run.get(0);
}

}  // namespace fgc
