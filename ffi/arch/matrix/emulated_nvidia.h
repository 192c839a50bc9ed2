// The instructions of matrix/nvidia.h on the emulator. The layouts are those of the PTX ISA,
// spelled out here a second time on purpose: a kernel with a wrong index must fail.

#pragma once

#include "arch/device.h"

namespace ck {
namespace detail {

// To nearest even, as on sm_90.
inline f32 round_to_tf32(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? x : bit_cast<f32>((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000);
}

// The row of 16 bytes that a lane names for `ldmatrix` and `stmatrix`.
inline Vec<u32, 4>* matrix_row(SharedAddress address) {
  return static_cast<Vec<u32, 4>*>(native::machine->shared_pointer(address));
}

}  // namespace detail

// Lane l holds the same N values of k for rows l / 4 and l / 4 + 8 of A as for column l / 4 of B,
// and l % 4 tells which. Its sum i is that of row l / 4 + 8 (i / 2) and column 2 (l % 4) + i % 2.
// float64 has only the first 8 rows.
template <class A, class B, int N, int Rows, class C, int Sums>
void mma_sync(const Vec<Vec<A, N>, Rows>& a, const Vec<B, N>& b, Vec<C, Sums>& c) {
  static_assert(N * sizeof(A) == 8 && Rows == (is_same<A, f64> ? 1 : 2) && Sums == 2 * Rows);
  static_assert(is_same<A, B> ? is_one_of<A, f64, f32, f16, bf16, i8, e4m3, e5m2>
                              : is_one_of<A, e4m3, e5m2> && is_one_of<B, e4m3, e5m2>,
                "There is no such mma.sync.");
  Vec<Vec<C, N>, Rows + 1> own;
  for (int row = 0; row < Rows; ++row) own[row] = convert<C>(a[row]);
  own[Rows] = convert<C>(b);
  if constexpr (is_same<A, f32>) {
    for (int i = 0; i < (Rows + 1) * N; ++i) {
      own[i / N][i % N] = detail::round_to_tf32(own[i / N][i % N]);
    }
  }
  const auto* lanes = native::exchange(own);
  const int lane = lane_index();
  for (int i = 0; i < Sums; ++i) {
    const int column = 2 * (lane % 4) + i % 2;
    for (int k = 0; k < 4 * N; ++k) {
      c[i] += lanes[lane / 4 * 4 + k / N][i / 2][k % N] * lanes[4 * column + k / N][Rows][k % N];
    }
  }
}

// Lane 8 i + r names row r of matrix i. Lane l gets elements (l / 4, 2 (l % 4) + e) of each.
template <bool transposed>
Vec<u32, 4> ldmatrix(SharedAddress row) {
  sync_wave();
  const auto* rows = native::exchange(bit_cast<Vec<u16, 8>>(load(detail::matrix_row(row))));
  const int lane = lane_index();
  Vec<u16, 8> halves;
  for (int i = 0; i < 8; ++i) {
    const int down = lane / 4, across = 2 * (lane % 4) + i % 2;
    halves[i] = transposed ? rows[i / 2 * 8 + across][down] : rows[i / 2 * 8 + down][across];
  }
  return bit_cast<Vec<u32, 4>>(halves);
}

inline void stmatrix(SharedAddress row, const Vec<u32, 4>& words) {
  const auto* lanes = native::exchange(words);
  const int lane = lane_index();
  Vec<u32, 4> own;
  for (int i = 0; i < 4; ++i) own[i] = lanes[lane % 8 * 4 + i][lane / 8];
  store(detail::matrix_row(row), own);
  sync_wave();
}

}  // namespace ck
