// Work on narrow values inside 32-bit words: moving bytes, and arithmetic on pairs of halves.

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

// Byte `i` of `first` and byte `j` of `second`, each in a half of its own. The first of these
// bytes must be below 128.
CK_DEVICE u32 spread_bytes(u32 first, int i, u32 second, int j) {
#if defined(CK_NVIDIA)
  // A digit of 8 or more gives the sign of its byte.
  const u32 selector = 0x8080 + 0x1011 * i + 0x100 * (4 + j);
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(selector));
  return first;
#else
  return (first >> 8 * i & 0xFF) | (second >> 8 * j & 0xFF) << 16;
#endif
}

// A constant that stays in a register. NVIDIA's assembler would set it anew for each use.
CK_DEVICE u32 in_register(u32 constant) {
#if defined(CK_NVIDIA)
  return constant + threadIdx.z;  // always 0, which the assembler cannot know
#else
  return constant;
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

// The low half of `word` twice, or with `half` of 1 the high one.
CK_DEVICE u32 repeat_half(u32 word, int half) {
#if defined(CK_NVIDIA)
  if (half == 0) asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a};}" : "+r"(word));
  if (half == 1) asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b};}" : "+r"(word));
  return word;
#else
  return pair_up<16>(word, half, word, half);
#endif
}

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

// In both halves, the bits of `first` that `mask` names, and the others of `second`.
template <u32 mask>
CK_DEVICE u32 merge_halves(u32 first, u32 second) {
  constexpr u32 both = mask * 0x10001;
#if defined(CK_NVIDIA)
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(first) : "r"(second), "n"(both));
  return first;
#else
  return (first & both) | (second & ~both);
#endif
}

// The two values of a pair of f16 or bf16.
template <class T>
CK_DEVICE Vec<f32, 2> unpack_halves(u32 pair) {
  return convert<f32>(bit_cast<Vec<T, 2>>(pair));
}

// The reverse, for values that T holds exactly. Most AMD chips would round bfloat16 in software.
template <class T>
CK_DEVICE u32 pack_exactly(const Vec<f32, 2>& values) {
  if constexpr (is_same<T, f16>) return bit_cast<u32>(convert<f16>(values));
  return pair_up<16>(bit_cast<u32>(values[0]), 1, bit_cast<u32>(values[1]), 1);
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
  const auto x = unpack_halves<T>(a), y = unpack_halves<T>(b);
  return pack_exactly<T>({x[0] - y[0], x[1] - y[1]});
#endif
}

// `a * b + c` on pairs of 16-bit floats. With a `c`, the result must be exact in float32.
template <class T>
CK_DEVICE u32 multiply_halves(u32 a, u32 b, u32 c = 0x80008000) {
#if defined(CK_NVIDIA)
  if constexpr (is_same<T, f16>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
#else
#if defined(CK_AMD)
  if constexpr (is_same<T, f16>) {
    using Pair = native::HalfPair;
    return bit_cast<u32>(bit_cast<Pair>(a) * bit_cast<Pair>(b) + bit_cast<Pair>(c));
  }
#endif
  const auto x = unpack_halves<T>(a), y = unpack_halves<T>(b), z = unpack_halves<T>(c);
  return bit_cast<u32>(convert<T>(Vec<f32, 2>{x[0] * y[0] + z[0], x[1] * y[1] + z[1]}));
#endif
}

}  // namespace ck
