// The narrow float formats as data, and their conversions in portable, branch-free code. No step
// depends on subnormal f32 arithmetic, which XLA turns off on the CPU.

#pragma once

#include "arch/types.h"

namespace ck {

// `largest`, `overflow` and `nan` are bit patterns. A format whose `overflow` is not its `nan` has
// infinities. The FNUZ formats spend the pattern of -0 on their one NaN.
template <int mantissa_, int bias_, u32 largest_, u32 overflow_, u32 nan_>
struct FloatFormat {
  static constexpr int mantissa = mantissa_, bias = bias_;
  static constexpr u32 largest = largest_, overflow = overflow_, nan = nan_;

  static constexpr bool has_infinity = overflow != nan;
  static constexpr bool has_negative_zero = nan != 0x80;

  // A normal value's f32 pattern is `(pattern << dropped) + rebias`.
  static constexpr int dropped = 23 - mantissa;
  static constexpr u32 rebias = u32(127 - bias) << 23;
  static constexpr u32 smallest_normal_f32 = rebias + (1 << 23);
  static constexpr u32 largest_f32 = (largest << dropped) + rebias;
  // The f32 whose unit in the last place is this format's smallest subnormal.
  static constexpr u32 subnormal_anchor_f32 = smallest_normal_f32 + (u32(dropped) << 23);
};

template <class T>
struct Format;
// clang-format off
template <> struct Format<bf16> : FloatFormat<7, 127, 0x7F7F, 0x7F80, 0x7FC0> {};
template <> struct Format<f16> : FloatFormat<10, 15, 0x7BFF, 0x7C00, 0x7E00> {};
template <> struct Format<e4m3> : FloatFormat<3, 7, 0x7E, 0x7F, 0x7F> {};
template <> struct Format<e5m2> : FloatFormat<2, 15, 0x7B, 0x7C, 0x7E> {};
template <> struct Format<e4m3_fnuz> : FloatFormat<3, 8, 0x7F, 0x80, 0x80> {};
template <> struct Format<e5m2_fnuz> : FloatFormat<2, 16, 0x7F, 0x80, 0x80> {};
// clang-format on

namespace portable {

constexpr u32 f32_sign = 0x80000000, f32_infinity = 0x7F800000, f32_nan = 0x7FC00000;

template <class T>
CK_DEVICE f32 widen(T x) {
  using F = Format<T>;
  constexpr int sign_shift = 32 - 8 * sizeof(T);
  const u32 aligned = u32(x.bits) << sign_shift;
  if constexpr (is_same<T, bf16>) {
    return bit_cast<f32>(aligned);
  } else {
    const u32 magnitude = (aligned & ~f32_sign) >> sign_shift;
    const f32 anchor = bit_cast<f32>(u32{F::subnormal_anchor_f32});
    const u32 subnormal =
        bit_cast<u32>(bit_cast<f32>(F::subnormal_anchor_f32 + magnitude) - anchor);
    u32 wide = magnitude >> F::mantissa ? (magnitude << F::dropped) + F::rebias : subnormal;
    const bool is_special = F::has_negative_zero ? magnitude > F::largest : aligned == f32_sign;
    wide = is_special ? f32_nan : wide;
    if constexpr (F::has_infinity) wide = magnitude == F::overflow ? f32_infinity : wide;
    return bit_cast<f32>(wide | (aligned & f32_sign));
  }
}

// The patterns of 2^-127 and of NaN, at the two ends, both set the fraction's first bit.
CK_DEVICE f32 widen(e8m0 x) {
  return bit_cast<f32>(u32{x.bits} << 23 | u32{u8(x.bits + 1) < 2} << 22);
}

// The e2m1 in the low bits of `code`. Takes and gives bits, and so also serves a vector of words.
template <class Words>
CK_DEVICE Words widen_e2m1(Words code) {
  constexpr u32 half = 0x3F000000;
  const Words magnitude = code & 7;
  return (magnitude < 2 ? -magnitude & half : (magnitude << 22) + half) | (code & 8) << 28;
}

// A word whose upper half is `x` as a bfloat16, rounded to nearest even, in four instructions of an
// AMD GPU. A NaN is replaced, since its carry could reach the sign.
CK_DEVICE u32 round_to_upper_half(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  return x == x ? bits + 0x7FFF + (bits >> 16 & 1) : f32_nan;
}

// Rounds to nearest even. What is too large becomes infinity, or NaN in a format that has none.
template <class T>
CK_DEVICE T narrow(f32 x) {
  using F = Format<T>;
  const u32 magnitude = bit_cast<u32>(x) & ~f32_sign;
  const u32 just_under_half = (1u << (F::dropped - 1)) - 1;
  const u32 odd = (magnitude >> F::dropped) & 1;
  u32 bits = (magnitude - F::rebias + just_under_half + odd) >> F::dropped;
  if constexpr (!is_same<T, bf16>) {
    // Adding the anchor makes the f32 adder do a subnormal's rounding.
    const f32 anchor = bit_cast<f32>(u32{F::subnormal_anchor_f32});
    const u32 subnormal = bit_cast<u32>(bit_cast<f32>(magnitude) + anchor) - bit_cast<u32>(anchor);
    bits = magnitude < F::smallest_normal_f32 ? subnormal : bits;
    bits = bits > F::largest ? u32{F::overflow} : bits;
  }
  bits = magnitude > f32_infinity ? u32{F::nan} : bits;
  const u32 sign = (bit_cast<u32>(x) & f32_sign) >> (32 - 8 * sizeof(T));
  return T{static_cast<Unsigned<sizeof(T)>>(F::has_negative_zero || bits ? bits | sign : 0)};
}

// Rounds to odd, so that a second rounding to a narrower type is as good as a direct one.
CK_DEVICE f32 round_to_odd(f64 x) {
  const f32 nearest = static_cast<f32>(x);
  const bool grew = x > 0 ? nearest > x : nearest < x;
  return bit_cast<f32>((bit_cast<u32>(nearest) - grew) | (nearest != x));
}

}  // namespace portable
}  // namespace ck
