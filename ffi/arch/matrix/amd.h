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
