// The ways in which a wave can multiply small matrices, behind one interface.
//
// A unit adds the product of a (rows x depth) tile of A and a (depth x columns) tile of B to
// accumulators spread over the lanes. The lanes form `k_groups` groups, and each lane supplies
// `k_per_lane` values of k for `a_lines` rows of A and for one column of B. Which values of k a
// group takes is the caller's choice, as long as it is the same for A and B.
//
//   a_row(lane, line), b_column(lane), k_group(lane)    what a lane supplies
//   c_row(lane, i), c_column(lane, i)                   where its i-th of `outputs` sums belongs
//   output_run                                          how many in turn are neighbours in a row
//   round(values)                                       every value of A and B must pass through it
//   multiply(a, b, c)                                   the whole wave must call it
//
// `_plan/gemm/units.py` says which units each chip has.

#pragma once

#include "arch/device.h"

#if defined(CK_NVIDIA_FAMILY)
#include "arch/matrix/nvidia.h"
#elif defined(CK_AMD)
#include "arch/matrix/amd.h"
#else
#include "arch/matrix/emulated_amd.h"
#endif

namespace ck {

template <class TA, class TB, int tile_rows, int tile_columns, int groups, int per_lane,
          int lines = 1>
struct UnitShape {
  using A = TA;
  using B = TB;
  using Accumulator = Conditional<is_same<A, i8>, i32, Conditional<is_same<A, f64>, f64, f32>>;

  static constexpr int rows = tile_rows;
  static constexpr int columns = tile_columns;
  static constexpr int k_groups = groups;
  static constexpr int k_per_lane = per_lane;
  static constexpr int depth = k_groups * k_per_lane;
  static constexpr int a_lines = lines;
  static constexpr int outputs = rows * columns / wave_size;
  static constexpr bool has_ldmatrix = false;  // whether `ldmatrix` yields its fragments

  using FragmentA = Vec<Vec<A, k_per_lane>, a_lines>;
  using FragmentB = Vec<B, k_per_lane>;
  using FragmentC = Vec<Accumulator, outputs>;

  // Apart from `multiply`, so that a kernel can round a value once and use it many times.
  template <class T, int N>
  static CK_DEVICE Vec<T, N> round(const Vec<T, N>& values) {
    return values;
  }
};

// The fragment of A that `ldmatrix` gave, as the upper and lower rows of each half of k.
template <class Unit>
CK_DEVICE typename Unit::FragmentA fragment_a(const Vec<u32, 4>& words) {
  return bit_cast<typename Unit::FragmentA>(Vec<u32, 4>{{words[0], words[2], words[1], words[3]}});
}

// Plain multiply-adds, one sum to a lane, for the types that no instruction of a chip covers.
template <class T>
struct MultiplyAdd : UnitShape<T, T, wave_size / 8, 8, 1, sizeof(T) == 8 ? 2 : 4> {
  using Shape = typename MultiplyAdd::UnitShape;
  using Sum = typename Shape::Accumulator;
  static constexpr int output_run = 1;

  static CK_DEVICE int a_row(int lane, int) { return lane / 8; }
  static CK_DEVICE int b_column(int lane) { return lane % 8; }
  static CK_DEVICE int k_group(int) { return 0; }
  static CK_DEVICE int c_row(int lane, int) { return lane / 8; }
  static CK_DEVICE int c_column(int lane, int) { return lane % 8; }

  static CK_DEVICE void multiply(const typename Shape::FragmentA& a,
                                 const typename Shape::FragmentB& b, typename Shape::FragmentC& c) {
    CK_UNROLL
    for (int k = 0; k < Shape::depth; ++k) c[0] += convert<Sum>(a[0][k]) * convert<Sum>(b[k]);
  }
};

#if defined(CK_NVIDIA_FAMILY)

// mma.sync: m16n8 over 32 bytes of k, in which float32 is rounded to tf32; m8n8k4 for float64.
template <class A, class B, bool wide = is_same<A, f64>>
struct MmaSync : UnitShape<A, B, wide ? 8 : 16, 8, 4, 8 / sizeof(A), wide ? 1 : 2> {
  using Shape = typename MmaSync::UnitShape;
  static constexpr int output_run = 2;
  static constexpr bool has_ldmatrix = !wide;

  static CK_DEVICE int a_row(int lane, int line) { return lane / 4 + 8 * line; }
  static CK_DEVICE int b_column(int lane) { return lane / 4; }
  static CK_DEVICE int k_group(int lane) { return lane % 4; }
  static CK_DEVICE int c_row(int lane, int i) { return lane / 4 + i / 2 * 8; }
  static CK_DEVICE int c_column(int lane, int i) { return lane % 4 * 2 + i % 2; }

  static CK_DEVICE void multiply(const typename Shape::FragmentA& a,
                                 const typename Shape::FragmentB& b, typename Shape::FragmentC& c) {
    mma_sync(a, b, c);
  }
};

// Only AMD has these; the declarations let a kernel name them in a discarded branch.
template <int place, class C>
CK_DEVICE void keep_in_agprs(const Vec<C, 4>& sums);
template <class T>
CK_DEVICE Vec<T, 4> load_transposed(const T* quarter);

#else

// Only NVIDIA has this; the declaration lets a kernel name it in a discarded branch.
template <bool transposed>
CK_DEVICE Vec<u32, 4> ldmatrix(const void* row);

// The xf32 instruction drops the low 13 bits of a float32, which biases every product toward zero.
// This carries into the other bits, so that dropping them rounds to nearest even.
CK_DEVICE f32 round_for_xf32(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  const f32 carried = bit_cast<f32>(bits + 0xFFF + (bits >> 13 & 1));
  // From the largest xf32 on, a carry could make an infinity or spoil a NaN. Adding zero sets a
  // NaN's quiet bit, which is among those that are kept.
  return math::abs(x) < 0x1.ffcp127f ? carried : x + 0.0f;
}

// AMD's instructions leave a lane's sums down a column. Passing B first transposes the product, so
// that they run along a row and can be stored together.

// CDNA's 16x16 MFMA. `k_per_lane` tells the instructions of one type apart: float32 with 2 is xf32.
template <class A, class B, int k_per_lane>
struct Mfma : UnitShape<A, B, 16, 16, 4, k_per_lane> {
  using Shape = typename Mfma::UnitShape;
  static constexpr int output_run = is_same<A, f64> ? 1 : 4;

  static CK_DEVICE int a_row(int lane, int) { return lane % 16; }
  static CK_DEVICE int b_column(int lane) { return lane % 16; }
  static CK_DEVICE int k_group(int lane) { return lane / 16; }
  static CK_DEVICE int c_row(int lane, int) { return lane % 16; }
  static CK_DEVICE int c_column(int lane, int i) {
    return is_same<A, f64> ? lane / 16 + 4 * i : lane / 16 * 4 + i;
  }

  template <class T, int N>
  static CK_DEVICE Vec<T, N> round(Vec<T, N> values) {
    if constexpr (is_same<T, f32> && k_per_lane == 2) {
      static_for<N>([&](int i) { values[i] = round_for_xf32(values[i]); });
    }
    return values;
  }

  static CK_DEVICE void multiply(const typename Shape::FragmentA& a,
                                 const typename Shape::FragmentB& b, typename Shape::FragmentC& c) {
    c = mfma(b, a[0], c);
  }
};

// RDNA's 16x16x16 WMMA. On RDNA 3 both halves of the wave supply all of k.
template <class A, class B, int k_groups = family == Family::rdna3 ? 1 : 2>
struct Wmma : UnitShape<A, B, 16, 16, k_groups, 16 / k_groups> {
  using Shape = typename Wmma::UnitShape;
  static constexpr int output_run = k_groups == 1 ? 1 : 8;

  static CK_DEVICE int a_row(int lane, int) { return lane % 16; }
  static CK_DEVICE int b_column(int lane) { return lane % 16; }
  static CK_DEVICE int k_group(int lane) { return lane / 16 % k_groups; }
  static CK_DEVICE int c_row(int lane, int) { return lane % 16; }
  static CK_DEVICE int c_column(int lane, int i) {
    return k_groups == 1 ? lane / 16 + 2 * i : lane / 16 * 8 + i;
  }

  static CK_DEVICE void multiply(const typename Shape::FragmentA& a,
                                 const typename Shape::FragmentB& b, typename Shape::FragmentC& c) {
    c = wmma(b, a[0], c);
  }
};

// Float16 dot products of two, on RDNA 2 and 3. Each lane of a group of 8 holds one row of A, and
// a DPP8 modifier lends it to the whole group, so a lane loads one row and uses up to eight.
template <int rows, int columns>
struct Dpp : UnitShape<f16, f16, rows, columns, 1, 2> {
  using Shape = typename Dpp::UnitShape;
  static constexpr int output_run = 1;
  static_assert(wave_size == 32 && columns % 8 == 0 && Shape::outputs >= 1 && Shape::outputs <= 8);

  static CK_DEVICE int a_row(int lane, int) { return c_row(lane, lane % 8) % rows; }
  static CK_DEVICE int b_column(int lane) { return lane % columns; }
  static CK_DEVICE int k_group(int) { return 0; }
  static CK_DEVICE int c_row(int lane, int i) { return lane / columns * Shape::outputs + i; }
  static CK_DEVICE int c_column(int lane, int) { return lane % columns; }

  static CK_DEVICE void multiply(const typename Shape::FragmentA& a,
                                 const typename Shape::FragmentB& b, typename Shape::FragmentC& c) {
    dot2_dpp8(a[0], b, c);
  }
};

#endif

}  // namespace ck
