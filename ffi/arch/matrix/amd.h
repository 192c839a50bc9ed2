// AMD's matrix instructions, chosen by the types and lengths of their fragments.

#pragma once

#include "arch/types.h"

namespace ck {
namespace detail {

template <class T, int N>
using Native = T __attribute__((ext_vector_type(N)));

// The builtins name e4m3 "fp8" and e5m2 "bf8", whichever family of the two the chip reads.
template <class T>
constexpr bool is_chip_fp8 = family == Family::cdna3 ? is_same<T, e4m3_fnuz> : is_same<T, e4m3>;
template <class T>
constexpr bool is_chip_bf8 = family == Family::cdna3 ? is_same<T, e5m2_fnuz> : is_same<T, e5m2>;

}  // namespace detail

#define CK_IS_8_BIT(a_kind, b_kind) (detail::is_chip_##a_kind<A> && detail::is_chip_##b_kind<B>)

// Gives `c + a b` on a 16x16 tile.
template <class A, class B, int N, class C>
CK_DEVICE Vec<C, 4> mfma(const Vec<A, N>& a, const Vec<B, N>& b, const Vec<C, 4>& c) {
  using detail::Native;
#define CK_MFMA(condition, name, ...)                                                             \
  if constexpr (condition) {                                                                      \
    return bit_cast<Vec<C, 4>>(__builtin_amdgcn_mfma_##name(                                      \
        bit_cast<__VA_ARGS__>(a), bit_cast<__VA_ARGS__>(b), bit_cast<Native<C, 4>>(c), 0, 0, 0)); \
  } else
  // clang-format off
  CK_MFMA((is_same<A, f64> && N == 1), f64_16x16x4f64, f64)
  CK_MFMA((is_same<A, f32> && N == 1), f32_16x16x4f32, f32)
  CK_MFMA((is_same<A, f16> && N == 4), f32_16x16x16f16, Native<_Float16, 4>)
  CK_MFMA((is_same<A, bf16> && N == 4), f32_16x16x16bf16_1k, Native<i16, 4>)
#if defined(CK_FAMILY_CDNA2)
  CK_MFMA((is_same<A, i8> && N == 4), i32_16x16x16i8, i32)
#else
  CK_MFMA((is_same<A, i8> && N == 8), i32_16x16x32_i8, long)
  CK_MFMA(CK_IS_8_BIT(fp8, fp8), f32_16x16x32_fp8_fp8, long)
  CK_MFMA(CK_IS_8_BIT(fp8, bf8), f32_16x16x32_fp8_bf8, long)
  CK_MFMA(CK_IS_8_BIT(bf8, fp8), f32_16x16x32_bf8_fp8, long)
  CK_MFMA(CK_IS_8_BIT(bf8, bf8), f32_16x16x32_bf8_bf8, long)
#endif
#if defined(CK_FAMILY_CDNA3)
  CK_MFMA((is_same<A, f32> && N == 2), f32_16x16x8_xf32, Native<f32, 2>)
#elif defined(CK_FAMILY_CDNA4)
  CK_MFMA((is_same<A, f16> && N == 8), f32_16x16x32_f16, Native<_Float16, 8>)
  CK_MFMA((is_same<A, bf16> && N == 8), f32_16x16x32_bf16, Native<__bf16, 8>)
  CK_MFMA((is_same<A, i8> && N == 16), i32_16x16x64_i8, Native<i32, 4>)
#endif
  static_assert(N < 0, "This chip has no such MFMA.");
  // clang-format on
#undef CK_MFMA
}

// Two hints for a loop whose sums need the accumulation registers, AGPRs. Neither is an
// instruction. Without this one before the loop, LLVM 22 carries some sums round it in ordinary
// registers.
template <class C>
CK_DEVICE void start_in_agprs(Vec<C, 4>& sums) {
  auto values = bit_cast<detail::Native<C, 4>>(sums);
  asm volatile("" : "+a"(values));
  sums = bit_cast<Vec<C, 4>>(values);
}

// An MFMA may write other registers than it reads, and LLVM then copies them back at every step, or
// spills. So this gives each result a fixed `place`, of 64. A constraint must be a literal.
template <int place, class C>
CK_DEVICE void keep_in_agprs(const Vec<C, 4>& sums) {
  const auto values = bit_cast<detail::Native<C, 4>>(sums);
#define CK_PLACE(first, last) \
  if constexpr (4 * place == first) asm volatile("" ::"{a[" #first ":" #last "]}"(values));
  // clang-format off
  CK_PLACE(0, 3) CK_PLACE(4, 7) CK_PLACE(8, 11) CK_PLACE(12, 15)
  CK_PLACE(16, 19) CK_PLACE(20, 23) CK_PLACE(24, 27) CK_PLACE(28, 31)
  CK_PLACE(32, 35) CK_PLACE(36, 39) CK_PLACE(40, 43) CK_PLACE(44, 47)
  CK_PLACE(48, 51) CK_PLACE(52, 55) CK_PLACE(56, 59) CK_PLACE(60, 63)
  CK_PLACE(64, 67) CK_PLACE(68, 71) CK_PLACE(72, 75) CK_PLACE(76, 79)
  CK_PLACE(80, 83) CK_PLACE(84, 87) CK_PLACE(88, 91) CK_PLACE(92, 95)
  CK_PLACE(96, 99) CK_PLACE(100, 103) CK_PLACE(104, 107) CK_PLACE(108, 111)
  CK_PLACE(112, 115) CK_PLACE(116, 119) CK_PLACE(120, 123) CK_PLACE(124, 127)
  CK_PLACE(128, 131) CK_PLACE(132, 135) CK_PLACE(136, 139) CK_PLACE(140, 143)
  CK_PLACE(144, 147) CK_PLACE(148, 151) CK_PLACE(152, 155) CK_PLACE(156, 159)
  CK_PLACE(160, 163) CK_PLACE(164, 167) CK_PLACE(168, 171) CK_PLACE(172, 175)
  CK_PLACE(176, 179) CK_PLACE(180, 183) CK_PLACE(184, 187) CK_PLACE(188, 191)
  CK_PLACE(192, 195) CK_PLACE(196, 199) CK_PLACE(200, 203) CK_PLACE(204, 207)
  CK_PLACE(208, 211) CK_PLACE(212, 215) CK_PLACE(216, 219) CK_PLACE(220, 223)
  CK_PLACE(224, 227) CK_PLACE(228, 231) CK_PLACE(232, 235) CK_PLACE(236, 239)
  CK_PLACE(240, 243) CK_PLACE(244, 247) CK_PLACE(248, 251) CK_PLACE(252, 255)
  // clang-format on
#undef CK_PLACE
}

// Gives `c + a b` on a 16x16x16 tile.
template <class A, class B, int N, class C>
CK_DEVICE Vec<C, 8> wmma(const Vec<A, N>& a, const Vec<B, N>& b, const Vec<C, 8>& c) {
  using Lanes = Conditional<
      is_same<A, f16>, detail::Native<_Float16, N>,
      Conditional<is_same<A, bf16>, detail::Native<i16, N>, detail::Native<i32, N / 4>>>;
  const auto x = bit_cast<Lanes>(a);
  const auto y = bit_cast<Lanes>(b);
  const auto z = bit_cast<detail::Native<C, 8>>(c);
#define CK_WMMA(condition, name, ...)                                      \
  if constexpr (condition) {                                               \
    return bit_cast<Vec<C, 8>>(__builtin_amdgcn_wmma_##name(__VA_ARGS__)); \
  } else
  // clang-format off
#if defined(CK_FAMILY_RDNA3)
  CK_WMMA((is_same<A, f16>), f32_16x16x16_f16_w32, x, y, z)
  CK_WMMA((is_same<A, bf16>), f32_16x16x16_bf16_w32, x, y, z)
  CK_WMMA((is_same<A, i8>), i32_16x16x16_iu8_w32, /*signed*/ true, x, true, y, z, /*clamp*/ false)
#elif defined(CK_FAMILY_RDNA4)
  CK_WMMA((is_same<A, f16>), f32_16x16x16_f16_w32_gfx12, x, y, z)
  CK_WMMA((is_same<A, bf16>), f32_16x16x16_bf16_w32_gfx12, x, y, z)
  CK_WMMA((is_same<A, i8>), i32_16x16x16_iu8_w32_gfx12, true, x, true, y, z, false)
  CK_WMMA(CK_IS_8_BIT(fp8, fp8), f32_16x16x16_fp8_fp8_w32_gfx12, x, y, z)
  CK_WMMA(CK_IS_8_BIT(fp8, bf8), f32_16x16x16_fp8_bf8_w32_gfx12, x, y, z)
  CK_WMMA(CK_IS_8_BIT(bf8, fp8), f32_16x16x16_bf8_fp8_w32_gfx12, x, y, z)
  CK_WMMA(CK_IS_8_BIT(bf8, bf8), f32_16x16x16_bf8_bf8_w32_gfx12, x, y, z)
#endif
  static_assert(N < 0, "This chip has no such WMMA.");
  // clang-format on
#undef CK_WMMA
}

#undef CK_IS_8_BIT

// CDNA 4's transposing read of shared memory, for a whole wave. In each group of 16 lanes, lanes 4r
// to 4r + 3 name the quarters of row r of a 4x16 matrix, and lane c receives column c.
// Without the alias information of `__restrict__`, LLVM 22 would first wait for all direct loads.
template <class T>
CK_DEVICE Vec<T, 4> load_transposed(const T* __restrict__ quarter) {
  static_assert(family == Family::cdna4 && sizeof(T) == 2);
#if defined(CK_FAMILY_CDNA4)
  using Shared = __attribute__((address_space(3))) detail::Native<i16, 4>;
  return bit_cast<Vec<T, 4>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((Shared*)quarter));
#endif
}

// Adds to `c[i]` the dot product of this lane's `b` with the `a` of lane i of its group of 8. The
// builtins would spend a second instruction on the move between lanes.
template <int N>
CK_DEVICE void dot2_dpp8(const Vec<f16, 2>& a, const Vec<f16, 2>& b, Vec<f32, N>& c) {
#if defined(CK_FAMILY_RDNA2)
#define CK_DOT2 "v_dot2c_f32_f16_dpp"
#else
#define CK_DOT2 "v_dot2acc_f32_f16_dpp"
#endif
  static_for<N>([&](auto i) {
    f32& sum = c[i];
    const u32 x = bit_cast<u32>(a), y = bit_cast<u32>(b);
    asm(CK_DOT2 " %0, %1, %2 dpp8:[%3,%3,%3,%3,%3,%3,%3,%3]"
        : "+v"(sum)
        : "v"(x), "v"(y), "n"(i.value));
  });
#undef CK_DOT2
}

}  // namespace ck
