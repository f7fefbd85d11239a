// The pointwise ops on one element. Operands already have the type that the op computes in.
// Those named fast_* use the approximate hardware instructions.
#pragma once

#include "elements.hpp"

namespace fgc::ops {

#define FGC_OP(name, parameters, ...) \
  struct name { template <class T> FGC_FN auto of parameters { return __VA_ARGS__; } }
#define FGC_UNARY(name, ...) FGC_OP(name, (T x), __VA_ARGS__)
#define FGC_BINARY(name, ...) FGC_OP(name, (T a, T b), __VA_ARGS__)
#define FGC_INSTRUCTION(name, instruction)                                     \
  struct name {                                                                \
    FGC_FN f32 of(f32 x) {                                                     \
      f32 y;                                                                   \
      asm(instruction " %0, %1;" : "=f"(y) : "f"(x));                          \
      return y;                                                                \
    }                                                                          \
  }

// Integers wrap, so their arithmetic is unsigned.
template <class T> FGC_FN auto wrapping(T x) {
  if constexpr (is<T, f32>) return x;
  else return std::make_unsigned_t<T>(x);
}

template <bool Larger, class T> FGC_FN T extreme(T a, T b) {
  if constexpr (!is<T, f32>) return (a > b) == Larger ? a : b;
  else {
    f32 y;
    if constexpr (Larger) asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
    else asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
    return y;
  }
}

template <class T> FGC_FN T quotient(T a, T b) {
  if constexpr (is<T, f32>) return a / b;
  else return b == 0 ? 0 : b == -1 ? T(-wrapping(a)) : a / b;
}

template <class T> FGC_FN T leftover(T a, T b) {
  if constexpr (is<T, f32>) return fmodf(a, b);
  else return b == 0 || b == -1 ? 0 : a % b;
}

FGC_INSTRUCTION(fast_sqrt, "sqrt.approx.ftz.f32");
FGC_INSTRUCTION(fast_rsqrt, "rsqrt.approx.ftz.f32");
FGC_INSTRUCTION(fast_recip, "rcp.approx.ftz.f32");
FGC_INSTRUCTION(fast_exp2, "ex2.approx.ftz.f32");
FGC_INSTRUCTION(fast_log2, "lg2.approx.ftz.f32");
FGC_INSTRUCTION(fast_sin, "sin.approx.ftz.f32");
FGC_INSTRUCTION(fast_cos, "cos.approx.ftz.f32");
FGC_INSTRUCTION(fast_tanh, "tanh.approx.f32");
FGC_UNARY(fast_exp, fast_exp2::of(x * 1.442695041f));
FGC_UNARY(fast_log, fast_log2::of(x) * 0.6931471806f);
FGC_UNARY(fast_sigmoid, fast_tanh::of(x * 0.5f) * 0.5f + 0.5f);
FGC_BINARY(fast_div, is<T, f32> ? T(a * fast_recip::of(b)) : quotient(a, b));

FGC_UNARY(neg, T(-wrapping(x)));
FGC_UNARY(abs_, is<T, f32> ? T(fabsf(x)) : x < 0 ? neg::of(x) : x);
FGC_UNARY(not_, is<T, i1> ? T(!x) : T(~i64(x)));
FGC_UNARY(recip, 1 / x);
FGC_UNARY(sqrt, sqrtf(x));
FGC_UNARY(rsqrt, rsqrtf(x));
FGC_UNARY(exp, expf(x));
FGC_UNARY(exp2, exp2f(x));
FGC_UNARY(expm1, expm1f(x));
FGC_UNARY(log, logf(x));
FGC_UNARY(log2, log2f(x));
FGC_UNARY(log1p, log1pf(x));
FGC_UNARY(sin, sinf(x));
FGC_UNARY(cos, cosf(x));
FGC_UNARY(tanh, tanhf(x));
FGC_UNARY(erf, erff(x));
FGC_UNARY(floor, floorf(x));
FGC_UNARY(ceil, ceilf(x));
FGC_UNARY(round_, rintf(x));
FGC_UNARY(trunc, truncf(x));
FGC_UNARY(softplus, extreme<true>(x, 0.f) + log1pf(expf(-fabsf(x))));

// These two follow backends/cutedsl/core/scalar.py, which says how they keep subnormal results.
struct sigmoid {
  FGC_FN f32 of(f32 x) {
    f32 root = fast_exp2::of(x * -0.7213475204f), scale = 0x1p-32f;
    return fast_recip::of(fmaf(root * scale, root, scale)) * scale;
  }
};

struct erfc {
  FGC_FN f32 of(f32 x) {
    f32 r = fast_recip::of(fabsf(x) + 2), tail = 11.740447f;
    for (f32 coefficient : {-23.562683f, 12.914479f, 0.46693382f, 2.272647f, 1.1090531f, 0.5646794f})
      tail = fmaf(tail, r, coefficient);
    f32 root = fast_exp2::of(x * x * -0.7213475204f), positive = __fmul_rn(tail * r * root, root);
    return x < 0 ? 2 - positive : positive;
  }
};

FGC_BINARY(add, T(wrapping(a) + wrapping(b)));
FGC_BINARY(sub, T(wrapping(a) - wrapping(b)));
FGC_BINARY(mul, T(wrapping(a) * wrapping(b)));
FGC_BINARY(unfused_mul, is<T, f32> ? T(__fmul_rn(a, b)) : mul::of(a, b));
FGC_BINARY(div, quotient(a, b));
FGC_BINARY(rem, leftover(a, b));
FGC_BINARY(pow_, powf(a, b));
FGC_BINARY(min_, extreme<false>(a, b));
FGC_BINARY(max_, extreme<true>(a, b));
FGC_BINARY(and_, T(a & b));
FGC_BINARY(or_, T(a | b));
FGC_BINARY(xor_, T(a ^ b));
FGC_BINARY(shl, b >= width<T> ? 0 : T(wrapping(a) << max_::of<T>(b, 0)));
FGC_BINARY(shr, a >> min_::of<T>(max_::of<T>(b, 0), width<T> - 1));
FGC_BINARY(eq, a == b);
FGC_BINARY(ne, a != b);
FGC_BINARY(lt, a < b);
FGC_BINARY(le, a <= b);
FGC_BINARY(gt, a > b);
FGC_BINARY(ge, a >= b);
FGC_OP(choose, (i1 condition, T a, T b = T{}), condition ? a : b);

#undef FGC_OP
#undef FGC_UNARY
#undef FGC_BINARY
#undef FGC_INSTRUCTION

template <class To> struct bitcast {
  template <class T> FGC_FN To of(T x) { return from_bits<To>(to_bits(x)); }
};

template <class To, Round R = Round::nearest> struct cast {
  template <class T> FGC_FN To of(T x) {
    if constexpr (is<To, i1, i4, ui4, i8, ui8, i32, i64>) return to_integer<To>(widen(x));
    else return to_float<To, R>(f32(widen(x)));
  }
};

// The result of a reduction over nothing.
template <class Combine, class T> FGC_FN T identity() {
  if constexpr (is<Combine, add, mul>) return is<Combine, mul>;
  else if constexpr (is<T, f32>) return __uint_as_float(is<Combine, max_> ? 0xff800000 : 0x7f800000);
  else return T((uint64_t(1) << (width<T> - 1)) - is<Combine, min_>);
}

}  // namespace fgc::ops
