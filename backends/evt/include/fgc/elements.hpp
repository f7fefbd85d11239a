// Element types, their bits in memory, and the casts between them.
#pragma once

#include <cstdint>
#include <type_traits>

#define FGC_FN static __device__ __forceinline__

namespace fgc {

using f32 = float;
using i32 = int32_t;
using i64 = int64_t;
using i1 = bool;

enum class Format { f16, bf16, f8E4M3FN, f8E5M2, f8E8M0FNU, f4E2M1FN, i4, ui4, i8, ui8 };
enum class Round { nearest, up, down };

// A type narrower than 32 bits is held as its bits, zero-extended.
template <Format F, int Bits> struct Narrow { uint32_t bits; };
using f16 = Narrow<Format::f16, 16>;
using bf16 = Narrow<Format::bf16, 16>;
using f8E4M3FN = Narrow<Format::f8E4M3FN, 8>;
using f8E5M2 = Narrow<Format::f8E5M2, 8>;
using f8E8M0FNU = Narrow<Format::f8E8M0FNU, 8>;
using f4E2M1FN = Narrow<Format::f4E2M1FN, 4>;
using i4 = Narrow<Format::i4, 4>;
using ui4 = Narrow<Format::ui4, 4>;
using i8 = Narrow<Format::i8, 8>;
using ui8 = Narrow<Format::ui8, 8>;

template <class T, class... Others> constexpr bool is = (std::is_same_v<T, Others> || ...);
template <class T> inline constexpr int width = 8 * sizeof(T);  // in memory
template <Format F, int Bits> inline constexpr int width<Narrow<F, Bits>> = Bits;

template <class T> FGC_FN uint64_t to_bits(T x) {
  if constexpr (is<T, f32>) return __float_as_uint(x);
  else if constexpr (is<T, i32>) return uint32_t(x);
  else if constexpr (is<T, i64, i1>) return x;
  else return x.bits;
}

template <class T> FGC_FN T from_bits(uint64_t bits) {
  if constexpr (is<T, f32>) return __uint_as_float(uint32_t(bits));
  else if constexpr (is<T, i1>) return uint32_t(bits) != 0;
  else if constexpr (is<T, i32, i64>) return T(bits);
  else return T{uint32_t(bits)};
}

// The same number as an f32, an i32 or an i64.
template <class T> FGC_FN auto widen(T x) {
  if constexpr (is<T, f32, i32, i64>) return x;
  else if constexpr (is<T, i1>) return i32(x);
  else if constexpr (is<T, ui4, ui8>) return i32(x.bits);
  else if constexpr (is<T, i4>) return i32(x.bits << 28) >> 28;
  else if constexpr (is<T, i8>) return i32(int8_t(x.bits));
  else if constexpr (is<T, bf16>) return __uint_as_float(x.bits << 16);
  else if constexpr (is<T, f8E8M0FNU>)  // 2^-127 and NaN both set the first mantissa bit
    return __uint_as_float(x.bits << 23 | (x.bits == 0 || x.bits == 255 ? 1 << 22 : 0));
  else if constexpr (is<T, f4E2M1FN>) return __uint_as_float((x.bits & 7) << 22 | (x.bits & 8) << 28) * 0x1p126f;
  else {
    uint32_t half = x.bits;
    if constexpr (is<T, f8E4M3FN>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(half) : "h"(uint16_t(x.bits)));
    if constexpr (is<T, f8E5M2>) half <<= 8;
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(uint16_t(half)));
    return wide;
  }
}

template <class To, class From> FGC_FN To to_integer(From x) {
  if constexpr (is<From, f32> && is<To, i64>) return x == x ? __float2ll_rn(x) : 0;
  else if constexpr (is<From, f32>) return to_integer<To>(i32(__float2int_rn(x)));
  else if constexpr (is<To, i64, From>) return x;
  else if constexpr (is<To, i1>) return x > 0;
  else {
    constexpr bool is_signed = is<To, i4, i8, i32>;
    constexpr From high = (i64(1) << (width<To> - is_signed)) - 1, low = is_signed ? -high - 1 : 0;
    return from_bits<To>(uint32_t(x < low ? low : x > high ? high : x) & ~0u >> (32 - width<To>));
  }
}

template <class To, Round R> FGC_FN To to_float(f32 x) {
  if constexpr (is<To, f32>) {
    return x;
  } else if constexpr (is<To, f8E8M0FNU>) {
    uint32_t exponent = min((__float_as_uint(x) + (R == Round::up ? 0x7fffff : 0)) >> 23, 254u);
    return {x != x ? 255 : x > 0x1p-127f ? exponent : 0};
  } else if constexpr (is<To, f4E2M1FN>) {
    // Adding a power of two whose last place is the format's spacing rounds to nearest even.
    f32 size = fminf(fabsf(x), 6);
    f32 magic = __uint_as_float(max(__float_as_uint(size) & 0x7f800000, 127u << 23) + (22 << 23));
    uint32_t code = __float_as_uint((size + magic - magic) * 0x1p-126f) >> 22;
    return {x != x ? 0 : code | (__float_as_uint(x) >> 28 & 8)};
  } else if constexpr (width<To> == 16) {
    uint32_t pair;
    if constexpr (is<To, f16>) asm("cvt.rn.f16x2.f32 %0, 0f00000000, %1;" : "=r"(pair) : "f"(x));
    else asm("cvt.rn.bf16x2.f32 %0, 0f00000000, %1;" : "=r"(pair) : "f"(x));
    return {pair};
  } else {
    uint16_t pair;
    if constexpr (is<To, f8E5M2>) asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
    else asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
    return {pair};
  }
}

}  // namespace fgc
