// Work on narrow values inside 32-bit words: moving bytes, and widening integers two at a time.

#pragma once

#include "arch/convert.h"

namespace ck {

// Byte i of the result is the one that hex digit i of `selector` names: 0 to 3 are the bytes of
// `first`, and 4 to 7 those of `second`.
CK_DEVICE u32 permute_bytes(u32 first, u32 second, u32 selector) {
#if defined(CK_NVIDIA)
  return __byte_perm(first, second, selector);
#elif defined(CK_AMD)
  const u32 halves = (selector | selector << 8) & 0x00FF00FF;
  return __builtin_amdgcn_perm(second, first, (halves | halves << 4) & 0x07070707);
#else
  const u64 bytes = u64{second} << 32 | first;
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return word;
#endif
}

// A word whose halves start with value `i` of `first` and value `j` of `second`, where each value
// has `bits` bits. What lies above the two values is unspecified.
template <int bits>
CK_DEVICE u32 pair_up(u32 first, int i, u32 second, int j) {
  if constexpr (bits == 4) {
    if (i % 2 == j % 2) return pair_up<8>(first, i / 2, second, j / 2) >> i % 2 * 4;
    return pair_up<8>(first >> i % 2 * 4, i / 2, second >> j % 2 * 4, j / 2);
  } else if constexpr (bits == 8) {
    return permute_bytes(first, second, 0x0011 * i + 0x1100 * (4 + j));
  } else {
    return permute_bytes(first, second, 0x5410 + 0x0022 * i + 0x2200 * j);
  }
}

namespace detail {

// `(word & keep) ^ flip` in both halves. NVIDIA's compiler would spend an instruction on each step.
template <u32 keep, u32 flip>
CK_DEVICE u32 mask_halves(u32 word) {
  constexpr u32 both = 0x10001;
#if defined(CK_NVIDIA)
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "n"(keep * both), "n"(flip * both));
  return word;
#else
  return (word & keep * both) ^ flip * both;
#endif
}

// `a - b` on pairs of 16-bit floats whose differences are exact.
template <class T>
CK_DEVICE u32 subtract_halves(u32 a, u32 b) {
#if defined(CK_NVIDIA)
  if constexpr (is_same<T, f16>) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    constexpr u32 minus_ones = 0xBF80BF80;  // sm_80 cannot subtract bfloat16
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(minus_ones));
  }
  return a;
#else
#if defined(CK_AMD)
  if constexpr (is_same<T, f16>) {
    return bit_cast<u32>(bit_cast<native::HalfPair>(a) - bit_cast<native::HalfPair>(b));
  }
#endif
  const auto x = convert<f32>(bit_cast<Vec<T, 2> >(a)), y = convert<f32>(bit_cast<Vec<T, 2> >(b));
  const Vec<f32, 2> difference = {x[0] - y[0], x[1] - y[1]};
  if constexpr (is_same<T, f16>) return bit_cast<u32>(convert<f16>(difference));
  return pair_up<16>(bit_cast<u32>(difference[0]), 1, bit_cast<u32>(difference[1]), 1);
#endif
}

}  // namespace detail

// The two int8 or int4 values of a `pair_up`, as a pair of f16 or bf16. Conversion instructions are
// several times slower than this: put the bits into the fraction of the power of two whose last
// place is worth 1, then take that power away.
template <class To, class From>
CK_DEVICE u32 widen_integers(u32 pair) {
  using detail::mask_halves;
  constexpr u32 power = is_same<To, f16> ? 0x6400 : 0x4300;
  constexpr u32 sign = is_same<From, i4> ? 0x8 : 0x80;
  if constexpr (is_same<To, bf16> && is_same<From, i8>) {
    // The fraction holds only 7 bits. The sign, worth -128, doubles the power that is taken away.
    return detail::subtract_halves<To>(mask_halves<sign - 1, power>(pair),
                                       mask_halves<sign, power>(pair));
  } else {
    return detail::subtract_halves<To>(mask_halves<2 * sign - 1, power | sign>(pair),
                                       (power | sign) * 0x10001);
  }
}

}  // namespace ck
