// AMD's matrix instructions on the emulator. The layouts are those of AMD's matrix instruction
// calculator, spelled out here a second time on purpose: a kernel with a wrong index must fail.

#pragma once

#include "arch/device.h"

namespace ck {
namespace detail {

// One lane's operands, widened once, before the exchange.
template <class C, int N>
struct LaneOperands {
  Vec<C, N> a, b;
};

template <class T>
constexpr bool is_readable =
    !is_fp8<T> || (family == Family::cdna3   ? is_one_of<T, e4m3_fnuz, e5m2_fnuz>
                   : family == Family::cdna4 ? is_one_of<T, e4m3, e5m2>
                                             : family == Family::rdna4 && is_one_of<T, e4m3, e5m2>);

template <class C, class A, class B, int N>
const LaneOperands<C, N>* share_operands(const Vec<A, N>& a, const Vec<B, N>& b) {
  static_assert(is_readable<A> && is_readable<B>, "This chip reads the other family of fp8.");
  return native::exchange(LaneOperands<C, N>{convert<C>(a), convert<C>(b)});
}

inline f32 truncate_to_xf32(f32 x) { return bit_cast<f32>(bit_cast<u32>(x) & 0xFFFFE000); }

}  // namespace detail

// Lane l holds A[l % 16][k] and B[k][l % 16] for k = N (l / 16) + e, and C[i][l % 16] for
// i = 4 (l / 16) + r; in float64, for i = 4 r + l / 16.
template <class A, class B, int N, class C>
Vec<C, 4> mfma(const Vec<A, N>& a, const Vec<B, N>& b, Vec<C, 4> c) {
  static_assert(N > 0 && wave_size == 64);
  const auto* lanes = detail::share_operands<C>(a, b);
  const int lane = lane_index();
  for (int r = 0; r < 4; ++r) {
    const int i = is_same<A, f64> ? 4 * r + lane / 16 : 4 * (lane / 16) + r;
    for (int k = 0; k < 4 * N; ++k) {
      const C x = lanes[i + 16 * (k / N)].a[k % N];
      const C y = lanes[lane % 16 + 16 * (k / N)].b[k % N];
      if constexpr (is_same<A, f32> && N == 2) {
        c[r] += detail::truncate_to_xf32(x) * detail::truncate_to_xf32(y);
      } else {
        c[r] += x * y;
      }
    }
  }
  return c;
}

template <class C>
void start_in_agprs(Vec<C, 4>&) {}
template <int place, class C>
void keep_in_agprs(const Vec<C, 4>&) {}

// Lane l holds A[l % 16][k], B[k][l % 16] and C[i][l % 16], where
//   RDNA 3            k = e, in both halves of the wave        i = 2 r + l / 16
//   RDNA 4, 16 bits   k = 8 (e / 4) + 4 (l / 16) + e % 4       i = 8 (l / 16) + r
//   RDNA 4, 8 bits    k = 8 (l / 16) + e                       i = 8 (l / 16) + r
template <class A, class B, int N, class C>
Vec<C, 8> wmma(const Vec<A, N>& a, const Vec<B, N>& b, Vec<C, 8> c) {
  constexpr bool is_rdna3 = family == Family::rdna3;
  static_assert((is_rdna3 && N == 16) || (family == Family::rdna4 && N == 8));
  const auto* lanes = detail::share_operands<C>(a, b);
  const int lane = lane_index();
  for (int r = 0; r < 8; ++r) {
    const int i = is_rdna3 ? 2 * r + lane / 16 : 8 * (lane / 16) + r;
    for (int k = 0; k < 16; ++k) {
      // On RDNA 3 either copy may be read, so take from each in turn.
      const int half = is_rdna3 ? k % 2 : sizeof(A) == 2 ? k / 4 % 2 : k / 8;
      const int e = is_rdna3 ? k : sizeof(A) == 2 ? k / 8 * 4 + k % 4 : k % 8;
      c[r] += lanes[i + 16 * half].a[e] * lanes[lane % 16 + 16 * half].b[e];
    }
  }
  return c;
}

// Each lane reads 8 aligned bytes. Element e of lane l's result is then element l % 4 of what lane
// 16 (l / 16) + 4 e + l % 16 / 4 has read.
template <class T>
Vec<T, 4> load_transposed(const T* quarter) {
  static_assert(family == Family::cdna4 && sizeof(T) == 2);
  const auto* lanes = native::exchange(load_vec<4>(quarter));
  const int lane = lane_index();
  Vec<T, 4> column;
  for (int e = 0; e < 4; ++e) column[e] = lanes[lane / 16 * 16 + 4 * e + lane % 16 / 4][lane % 4];
  return column;
}

// Instruction r carries the modifier dpp8:[r,r,r,r,r,r,r,r]: in each group of 8 lanes, all take
// their first operand from lane r.
template <int N>
void dot2_dpp8(const Vec<f16, 2>& a, const Vec<f16, 2>& b, Vec<f32, N>& c) {
  static_assert(N > 0 && (family == Family::rdna2 || family == Family::rdna3));
  const auto* lanes = detail::share_operands<f32>(a, b);
  const int lane = lane_index();
  for (int r = 0; r < N; ++r) {
    const auto& lent = lanes[lane / 8 * 8 + r].a;
    c[r] += lent[0] * lanes[lane].b[0] + lent[1] * lanes[lane].b[1];
  }
}

}  // namespace ck
