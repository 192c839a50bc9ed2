// How the CPU's GEMM reads its matrices in the accumulate type. `b` goes straight into registers, a
// panel at a time.

#pragma once

#include "arch/cpu_streams.h"
#include "cpu/simd.h"
#include "kernels/gemm/matrix.h"

namespace ck::cpu_gemm {

// The 4-bit value at the top of a word, or those of a vector of words.
template <class T, class Element, int n, class Words>
CK_DEVICE simd::Vector<T, n> from_top_bits(Words words) {
  if constexpr (is_same<Element, e2m1>) {
    return simd::cast<T, n>(bit_cast<simd::Vector<f32, n>>(portable::widen_e2m1(words >> 28)));
  } else if constexpr (is_signed<Element>) {
    return simd::cast<T, n>(simd::Vector<i32, n>(words) >> 28);
  } else {
    return simd::cast<T, n>(simd::Vector<i32, n>(words >> 28));
  }
}

// One value of `matrix`, cast to `Factor` and then to T.
template <class T, class Factor = T, class Source>
CK_DEVICE T value_at(const Source& matrix, i64 index) {
  const auto stored = *matrix.address(index);
  if constexpr (bits_of<typename Source::Element> == 4) {
    return from_top_bits<T, typename Source::Element, 1>(u32(stored.bits)
                                                         << (28 - 4 * (index & 1)));
  } else {
    return convert<T>(convert<Factor>(stored));
  }
}

// Likewise a vector of values.
template <class T, class Factor, class Element>
CK_DEVICE simd::Vector<T> vector_at(const Element* from) {
  constexpr int lanes = simd::lanes<T>;
  if constexpr (bits_of<Element> == 4) {
    if (T wide[lanes]; native::convert_prefix(from, wide, lanes) == lanes) {
      return simd::load<T>(wide);
    }
    // Every lane takes the word that holds its value, and shifts that value to the top.
    using Words = simd::Vector<u32, lanes>;
    Words lane = {};
    CK_UNROLL
    for (int i = 0; i < lanes; ++i) lane[i] = i;
    Conditional<(lanes > 8), u64, u32> packed = 0;
    __builtin_memcpy(&packed, from, lanes / 2);
    Words words = u32(packed) + Words{};
    if constexpr (lanes > 8) words = lane < 8 ? words : u32(packed >> 32) + Words{};
    return from_top_bits<T, Element, lanes>(words << (28 - lane % 8 * 4));
  } else if constexpr (is_same<Factor, T>) {
    return simd::load<T>(from);
  } else {
    Factor rounded[lanes];
    for (int i = 0; i < lanes; ++i) rounded[i] = convert<Factor>(from[i]);
    return simd::load<T>(rounded);
  }
}

template <class Source>
CK_DEVICE bool starts_byte(const Source&, i64 index) {
  return bits_of<typename Source::Element> >= 8 || index % 2 == 0;
}

// Fills `to` with the `count` values that lie `stride` apart from `index` on.
template <class Factor, class T, class Source>
CK_DEVICE void widen(T* __restrict to, const Source& matrix, i64 index, int count, i64 stride) {
  constexpr int lanes = simd::lanes<T>;
  const int whole = stride == 1 && starts_byte(matrix, index) ? count / lanes * lanes : 0;
  for (int i = 0; i < whole; i += lanes) {
    simd::store(to + i, vector_at<T, Factor>(matrix.address(index + i)));
  }
  for (int i = whole; i < count; ++i) to[i] = value_at<T, Factor>(matrix, index + i * stride);
}

constexpr int panel_rows = 4;

// A few vectors from each row of a strip.
template <class T, int vectors>
struct Panel {
  simd::Vector<T> at[panel_rows][vectors];

  // `vector(row, column)` gives each.
  template <class Make>
  CK_DEVICE explicit Panel(Make vector) {
    CK_UNROLL
    for (int row = 0; row < panel_rows; ++row) {
      CK_UNROLL
      for (int i = 0; i < vectors; ++i) at[row][i] = vector(row, i * simd::lanes<T>);
    }
  }
};

// Pieces of up to `panel_rows` rows of a matrix, as its index map gives them.
template <class Map>
struct Strip {
  Map map;
  int height, width;
  i64 starts[panel_rows] = {};

  CK_DEVICE Strip(const Map& source, i64 row, i64 column, int rows_left, int columns)
      : map(source), height(min(rows_left, panel_rows)), width(columns) {
    for (int i = 0; i < (Map::gathers_k ? height : 1); ++i) {
      starts[i] = Map::k_major ? map.index(row + i, column) : map.index(column, row + i);
    }
  }

  // How far a row starts from the first, in units of `per_element` values.
  CK_DEVICE i64 distance(int row, int per_element = 1) const {
    if constexpr (Map::gathers_k) return (starts[row] - starts[0]) / per_element;
    return row * (map.matrix().row_stride / per_element);
  }

  // Calls `body(panel, column)` from left to right, with zeros beyond the strip's edges. A value or
  // a vector of them first goes through `scaled(values, row, column)`.
  template <class T, class Factor, int vectors, bool prefetches, class Scaled, class Body>
  CK_DEVICE void for_each_panel(const Scaled& scaled, Body body) const {
    constexpr int step = vectors * simd::lanes<T>, bits = bits_of<typename Map::Element>;
    constexpr int per_element = bits == 4 ? 2 : 1, per_line = 8 * native::cache_line / bits;
    const auto& matrix = map.matrix();
    const i64 start = starts[0];
    const bool is_regular = height == panel_rows && starts_byte(matrix, start | matrix.row_stride);
    const i64 whole = is_regular ? width / step * step : 0;

    const auto* from = matrix.address(start);
    for (i64 column = 0; column < whole; column += step, from += step / per_element) {
      if (prefetches && !Map::gathers_k && column % per_line == 0) {  // the strip below
        CK_UNROLL
        for (int row = panel_rows; row < 2 * panel_rows; ++row) {
          native::prefetch_run<step * bits / 8>(from + distance(row, per_element));
        }
      }
      const Panel<T, vectors> panel([&](int row, int i) {
        const auto* values = from + distance(row, per_element) + i / per_element;
        return scaled(vector_at<T, Factor>(values), row, column + i);
      });
      body(panel, column);
    }
    for (i64 column = whole; column < width; column += step) {
      T values[panel_rows][step] = {};
      CK_NO_UNROLL
      for (int row = 0; row < height; ++row) {
        const i64 first = start + distance(row) + column;
        for (int i = 0; i < min(width - column, step); ++i) {
          values[row][i] = scaled(value_at<T, Factor>(matrix, first + i), row, column + i);
        }
      }
      body(Panel<T, vectors>([&](int row, int i) { return simd::load<T>(values[row] + i); }),
           column);
    }
  }
};

}  // namespace ck::cpu_gemm
