// The scalar operations that generated functors call, with XLA's semantics, on f32, f64 and the
// integers. Narrow floats are widened first. The quick f32 functions are in fast_math.h.

#pragma once

#include "arch/convert.h"
#include "arch/fast_math.h"

namespace ck::math {

#define CK_EXACT(name, function)                                \
  CK_DEVICE f64 name(f64 x) { return CK_BUILTIN(function)(x); } \
  CK_DEVICE f32 name(f32 x) { return CK_BUILTIN(function##f)(x); }
#define CK_UNARY_F64(name) \
  CK_DEVICE f64 name(f64 x) { return CK_LIBM(name)(x); }
#define CK_UNARY(name) \
  CK_UNARY_F64(name)   \
  CK_DEVICE f32 name(f32 x) { return CK_LIBM(name##f)(x); }
#define CK_BINARY(name, function)                                      \
  CK_DEVICE f64 name(f64 a, f64 b) { return CK_LIBM(function)(a, b); } \
  CK_DEVICE f32 name(f32 a, f32 b) { return CK_LIBM(function##f)(a, b); }

// clang-format off
CK_EXACT(abs, fabs) CK_EXACT(ceil, ceil) CK_EXACT(floor, floor)
CK_EXACT(round_away, round) CK_EXACT(round_even, rint)

CK_UNARY_F64(exp) CK_UNARY_F64(exp2) CK_UNARY_F64(expm1) CK_UNARY_F64(log) CK_UNARY_F64(log1p)
CK_UNARY_F64(erf) CK_UNARY_F64(erfc) CK_UNARY_F64(tanh)

CK_UNARY(sin) CK_UNARY(cos) CK_UNARY(tan) CK_UNARY(asin) CK_UNARY(acos) CK_UNARY(atan)
CK_UNARY(sinh) CK_UNARY(cosh) CK_UNARY(asinh) CK_UNARY(acosh) CK_UNARY(atanh)
CK_UNARY(cbrt) CK_UNARY(log2) CK_BINARY(atan2, atan2) CK_BINARY(pow, pow) CK_BINARY(rem, fmod)

#undef CK_EXACT
#undef CK_UNARY_F64
#undef CK_UNARY
#undef CK_BINARY

CK_DEVICE f32 exp2(f32 x) { return native::exp2(x); }
// clang-format on
CK_DEVICE f64 sqrt(f64 x) { return CK_BUILTIN(sqrt)(x); }
CK_DEVICE f32 sqrt(f32 x) { return native::sqrt(x); }
CK_DEVICE f32 rsqrt(f32 x) { return native::rsqrt(x); }
CK_DEVICE f64 rsqrt(f64 x) { return 1.0 / sqrt(x); }
CK_DEVICE f64 logistic(f64 x) { return 1.0 / (1.0 + exp(-x)); }

CK_DEVICE f32 fma(f32 a, f32 b, f32 c) { return native::fma(a, b, c); }
CK_DEVICE f64 fma(f64 a, f64 b, f64 c) { return CK_BUILTIN(fma)(a, b, c); }

// What to compute in: integers wrap, which in C++ only unsigned ones of 32 bits or more do.
template <class T>
using Wrapping = Conditional<is_float<T>, T, Conditional<sizeof(T) == 8, u64, u32>>;

template <class T>
CK_DEVICE T add(T a, T b) {
  return static_cast<T>(Wrapping<T>(a) + Wrapping<T>(b));
}

template <class T>
CK_DEVICE T sub(T a, T b) {
  return static_cast<T>(Wrapping<T>(a) - Wrapping<T>(b));
}

template <class T>
CK_DEVICE T mul(T a, T b) {
  return static_cast<T>(Wrapping<T>(a) * Wrapping<T>(b));
}

template <class T>
CK_DEVICE T neg(T x) {
  return static_cast<T>(-Wrapping<T>(x));
}

template <class T>
CK_DEVICE T abs(T x) {
  return x < T{0} ? neg(x) : x;
}

// Zeros and NaN stay as they are.
template <class T>
CK_DEVICE T sign(T x) {
  return x > T{0} ? T{1} : x < T{0} ? static_cast<T>(-1) : x;
}

// NaN if either argument is.
template <class T>
CK_DEVICE T maximum(T a, T b) {
  if constexpr (is_same<T, f32>) return native::maximum(a, b);
  return a > b || a != a ? a : b;
}

template <class T>
CK_DEVICE T minimum(T a, T b) {
  if constexpr (is_same<T, f32>) return native::minimum(a, b);
  return a < b || a != a ? a : b;
}

// On f32, to 2 ulp. On integers, toward zero, with all bits set for a divisor of 0.
template <class T>
CK_DEVICE T div(T a, T b) {
  if constexpr (is_same<T, f32>) {
    return native::divide(a, b);
  } else if constexpr (is_same<T, f64>) {
    return a / b;
  } else {
    if (b == 0) return static_cast<T>(-1);
    return is_signed<T> && b == static_cast<T>(-1) ? neg(a) : static_cast<T>(a / b);
  }
}

template <class T>
CK_DEVICE T rem(T a, T b) {
  if (b == 0) return a;
  return is_signed<T> && b == static_cast<T>(-1) ? T{0} : static_cast<T>(a % b);
}

// A float to an integer's power.
template <class T, class Integer>
CK_DEVICE T pow(T base, Integer exponent) {
  return pow(base, static_cast<T>(exponent));
}

template <int exponent, class T>
CK_DEVICE T integer_pow(T x) {
  if constexpr (exponent < 0) {
    return div(T{1}, integer_pow<-exponent>(x));
  } else if constexpr (exponent < 2) {
    return exponent == 0 ? T{1} : x;
  } else {
    const T even = integer_pow<exponent / 2>(mul(x, x));
    return exponent % 2 ? mul(x, even) : even;
  }
}

// 1 - x^2, without its cancellation near 1.
template <class T>
CK_DEVICE T one_minus_square(T x) {
  if constexpr (is_float<T>) {
    return fma(-x, x, T{1});
  } else {
    return sub(T{1}, mul(x, x));
  }
}

template <class T>
CK_DEVICE bool is_finite(T x) {
  return abs(x) <= ck::detail::largest_finite<T>();
}

template <class T>
CK_DEVICE T bitwise_and(T a, T b) {
  return static_cast<T>(a & b);
}

template <class T>
CK_DEVICE T bitwise_or(T a, T b) {
  return static_cast<T>(a | b);
}

template <class T>
CK_DEVICE T bitwise_xor(T a, T b) {
  return static_cast<T>(a ^ b);
}

template <class T>
CK_DEVICE T bitwise_not(T x) {
  return bitwise_xor(x, static_cast<T>(-1));
}

// A shift by the type's width or more, or by a negative count, moves every bit out.
template <class T>
CK_DEVICE T shift_left(T x, T count) {
  return Unsigned<sizeof(T)>(count) < 8 * sizeof(T) ? static_cast<T>(Wrapping<T>(x) << count)
                                                    : T{0};
}

template <class T>
CK_DEVICE T shift_right_logical(T x, T count) {
  using Bits = Unsigned<sizeof(T)>;
  return Bits(count) < 8 * sizeof(T) ? static_cast<T>(Bits(x) >> count) : T{0};
}

template <class T>
CK_DEVICE T shift_right_arithmetic(T x, T count) {
  using Signed = Conditional<sizeof(T) == 8, i64, i32>;
  constexpr int width = 8 * sizeof(T), padding = 8 * sizeof(Signed) - width;
  const Signed extended = static_cast<Signed>(Wrapping<T>(x) << padding) >> padding;
  return static_cast<T>(extended >> min(Unsigned<sizeof(T)>(count), width - 1u));
}

// Rounds to a format of that many bits, which has infinities and no subnormals.
template <int exponent_bits, int mantissa_bits, class T>
CK_DEVICE T reduce_precision(T x) {
  using Bits = Unsigned<sizeof(T)>;
  constexpr int width = 8 * sizeof(T), mantissa = width == 32 ? 23 : 52;
  constexpr int exponent = width - 1 - mantissa, bias = (1 << (exponent - 1)) - 1;
  const Bits sign = bit_cast<Bits>(x) >> (width - 1) << (width - 1);
  Bits magnitude = bit_cast<Bits>(x) ^ sign;
  if constexpr (mantissa_bits < mantissa) {
    constexpr Bits unit = Bits{1} << (mantissa - mantissa_bits);
    magnitude = (magnitude + unit / 2 - 1 + magnitude / unit % 2) / unit * unit;
  }
  if constexpr (exponent_bits < exponent) {
    constexpr int reach = (1 << (exponent_bits - 1)) - 1;
    const int power = static_cast<int>(magnitude >> mantissa) - bias;
    magnitude = power > reach ? Bits{2 * bias + 1} << mantissa : power <= -reach ? 0 : magnitude;
  }
  return x != x ? x : bit_cast<T>(magnitude | sign);
}

}  // namespace ck::math
