// The inner loops of the CPU's GEMM. They work on panels: a few pieces of stored rows of `b`,
// widened to the accumulate type in the first-level cache.

#pragma once

#include "arch/cpu_runs.h"
#include "kernels/gemm/matrix.h"

namespace ck::cpu_gemm {

constexpr int panel_lines = 8;
constexpr int panel_length = 256;

#if defined(__AVX512F__)
constexpr int register_bytes = 64;
#elif defined(__AVX2__)
constexpr int register_bytes = 32;
#else
constexpr int register_bytes = 16;
#endif

// Lines are filled with zeros up to a multiple of this.
constexpr int granule = 16;

template <class T>
struct Line {
  alignas(64) T values[panel_length];
};

template <class T>
struct Simd {
  typedef T Vector __attribute__((vector_size(register_bytes), may_alias));
  static constexpr int lanes = register_bytes / sizeof(T);

  static CK_DEVICE Vector& at(T* values) { return *reinterpret_cast<Vector*>(values); }
  static CK_DEVICE Vector at(const T* values) { return *reinterpret_cast<const Vector*>(values); }
};

// Fills `line` with `count` values that lie `stride` apart from `index` on, each cast to `Factor`.
template <class Factor, class T, class Source>
CK_DEVICE void widen(Line<T>& line, const Source& matrix, i64 index, int count, i64 stride = 1) {
  T* __restrict to = line.values;
  const auto* __restrict from = matrix.address(index);
  const auto cast = [](auto x) { return convert<T>(convert<Factor>(x)); };
  if constexpr (is_same<typename Source::Element, i4>) {
    const auto half = [&](i32 byte, int upper) {
      return cast(i32(u32(byte) << (28 - 4 * upper)) >> 28);
    };
    int done = 0;
    if (stride == 1 && index % 2 == 0) {
      for (i64 i = 0; i < count / 2; ++i) {
        to[2 * i] = half(from[i].bits, 0);
        to[2 * i + 1] = half(from[i].bits, 1);
      }
      done = count / 2 * 2;
    }
    for (int i = done; i < count; ++i) {
      const i64 at = index + i * stride;
      to[i] = half(matrix.address(at)->bits, at % 2);
    }
  } else if (stride == 1) {
    int done = 0;
    if constexpr (is_same<typename Source::Element, f16> && is_same<Factor, f32>) {
      done = native::widen_halves(from, to, count);
    }
    for (int i = done; i < count; ++i) to[i] = cast(from[i]);
  } else if (stride == 0) {
    const T value = cast(*from);
    for (int i = 0; i < count; ++i) to[i] = value;
  } else {
    for (int i = 0; i < count; ++i) to[i] = cast(from[i * stride]);
  }
  for (int i = count; i % granule != 0; ++i) to[i] = 0;
}

// For a panel whose lines run along N: adds `a[i]` times line i to `sums`.
template <class T>
CK_DEVICE void add_lines(const Line<T>* panel, int count, const T* a, T* sums) {
  using S = Simd<T>;
  typename S::Vector factors[panel_lines];
  CK_UNROLL
  for (int i = 0; i < panel_lines; ++i) factors[i] = a[i] - typename S::Vector{};
  for (int j = 0; j < count; j += S::lanes) {
    auto sum = factors[0] * S::at(panel[0].values + j);
    CK_UNROLL
    for (int i = 1; i < panel_lines; ++i) sum += factors[i] * S::at(panel[i].values + j);
    S::at(sums + j) += sum;
  }
}

// For a panel whose lines run along K: adds the dot product of `a` and line i to `sums[i]`.
template <class T>
CK_DEVICE void add_dots(const Line<T>* panel, int count, const T* a, T* sums) {
  using S = Simd<T>;
  typename S::Vector dots[panel_lines] = {};
  for (int k = 0; k < count; k += S::lanes) {
    CK_UNROLL
    for (int i = 0; i < panel_lines; ++i) dots[i] += S::at(a + k) * S::at(panel[i].values + k);
  }
  CK_UNROLL
  for (int i = 0; i < panel_lines; ++i) {
    const auto lanes = bit_cast<Vec<T, S::lanes>>(dots[i]);
    T total = lanes[0];
    CK_UNROLL
    for (int lane = 1; lane < S::lanes; ++lane) total += lanes[lane];
    sums[i] += total;
  }
}

}  // namespace ck::cpu_gemm
