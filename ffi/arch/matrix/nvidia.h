// NVIDIA's warp-level matrix instructions, and the loads that feed them.

#pragma once

#include "arch/device.h"

#if defined(CK_EMULATED)
#include "arch/matrix/emulated_nvidia.h"
#else

namespace ck {
namespace detail {

// The tensor cores would truncate, which biases every product toward zero.
template <class T>
CK_DEVICE u32 operand_word(u32 word) {
  if constexpr (is_same<T, f32>) {
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<f32>(word)));  // one instruction
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<f32>(word)));
#endif
  }
  return word;
}

}  // namespace detail

// Adds `a b` to `c` on a 16x8 tile. `a` holds the lane's two rows.
template <class A, class B, int N, class C>
CK_DEVICE void mma_sync(const Vec<Vec<A, N>, 2>& a, const Vec<B, N>& b, Vec<C, 4>& c) {
  auto x = bit_cast<Vec<u32, 4> >(a);
  auto y = bit_cast<Vec<u32, 2> >(b);
  static_for<4>([&](auto i) { x[i] = detail::operand_word<A>(x[i]); });
  static_for<2>([&](auto i) { y[i] = detail::operand_word<B>(y[i]); });
#define CK_MMA(TypeA, TypeB, shape, types, sum)                              \
  if constexpr (is_same<A, TypeA> && is_same<B, TypeB>) {                    \
    asm("mma.sync.aligned." shape ".row.col." types                          \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
        : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                         \
        : "r"(x[0]), "r"(x[2]), "r"(x[1]), "r"(x[3]), "r"(y[0]), "r"(y[1])); \
  } else
  // clang-format off
  CK_MMA(f32, f32, "m16n8k8", "f32.tf32.tf32.f32", "+f")
  CK_MMA(f16, f16, "m16n8k16", "f32.f16.f16.f32", "+f")
  CK_MMA(bf16, bf16, "m16n8k16", "f32.bf16.bf16.f32", "+f")
  CK_MMA(i8, i8, "m16n8k32", "s32.s8.s8.s32", "+r")
  CK_MMA(e4m3, e4m3, "m16n8k32", "f32.e4m3.e4m3.f32", "+f")
  CK_MMA(e4m3, e5m2, "m16n8k32", "f32.e4m3.e5m2.f32", "+f")
  CK_MMA(e5m2, e4m3, "m16n8k32", "f32.e5m2.e4m3.f32", "+f")
  CK_MMA(e5m2, e5m2, "m16n8k32", "f32.e5m2.e5m2.f32", "+f")
  static_assert(N < 0, "There is no such mma.sync.");
  // clang-format on
#undef CK_MMA
}

// The same on an 8x8 tile of float64.
CK_DEVICE void mma_sync(const Vec<Vec<f64, 1>, 1>& a, const Vec<f64, 1>& b, Vec<f64, 2>& c) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(c[0]), "+d"(c[1])
      : "d"(a[0][0]), "d"(b[0]));
}

// Loads four matrices of 8 rows of 16 bytes from shared memory. Lane l names row l % 8 of
// matrix l / 8, and receives of each matrix word l % 4 of row l / 4, after a transposition of its
// 16-bit elements if that is asked for.
template <bool transposed>
CK_DEVICE Vec<u32, 4> ldmatrix(SharedAddress row) {
  Vec<u32, 4> words;
#define CK_LDMATRIX(modifier)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])               \
               : "r"(row)                                                                     \
               : "memory")
  if constexpr (transposed) {
    CK_LDMATRIX(".trans");
  } else {
    CK_LDMATRIX("");
  }
#undef CK_LDMATRIX
  return words;
}

// The reverse, without a transposition. From sm_90 on.
CK_DEVICE void stmatrix(SharedAddress row, const Vec<u32, 4>& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace ck

#endif

namespace ck {

template <bool transposed>
CK_DEVICE Vec<u32, 4> ldmatrix(const void* row) {
  return ldmatrix<transposed>(shared_address(row));
}

}  // namespace ck
