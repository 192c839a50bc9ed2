// A convolution's three passes on the CPU, as plain loops under the GEMM's epilogue. A task takes
// all terms of its tile, so no result depends on the number of threads.

#pragma once

#include "cpu/gemm.h"
#include "kernels/rearrange/geometry.h"

namespace ck {
namespace cpu_conv {

// Sums rows of one tile.
template <class Problem>
class Rows {
  using T = typename Problem::Accumulator;
  using Axis = rearrange::Axis<i64>;
  static constexpr bool is_image_gradient = Problem::transpose_b;
  static constexpr bool is_weight_gradient = Problem::transpose_a;
  static constexpr i64 none = -1;
  static constexpr int windows_per_sum = 256;  // a long sum in two levels gathers less error

 public:
  CK_DEVICE Rows(const Problem& problem, const cpu_gemm::Tile& tile)
      : problem_(problem),
        geometry_(problem.geometry()),
        a_(problem.a(tile.batch)),
        b_(problem.b(tile.batch)),
        first_(tile.first_column),
        end_(first_ + tile.columns) {}

  CK_DEVICE void add_row(i64 row, T* sums) const {
    const i64 channels = geometry_.channels;
    if constexpr (!is_image_gradient && !is_weight_gradient) {
      for (i64 tap = 0; tap < problem_.taps; ++tap) {
        const i64 pixel = pixel_under(row, tap);
        for (i64 channel = 0; pixel != none && channel < channels; ++channel) {
          add_scaled(pixel, channel, tap * channels + channel, sums);
        }
      }
    } else if constexpr (is_image_gradient) {
      for (i64 tap = 0; tap < problem_.taps; ++tap) {
        if (const i64 window = window_over(row, tap); window != none) add_dots(window, tap, sums);
      }
    } else {
      for (i64 start = 0; start < problem_.k; start += windows_per_sum) {
        T part[Problem::tile_n] = {};
        for (i64 window = start; window < min(start + windows_per_sum, problem_.k); ++window) {
          const i64 pixel = pixel_under(window, row / channels);
          if (pixel != none) add_scaled(pixel, row % channels, window, part);
        }
        for (int i = 0; i < Problem::tile_n; ++i) sums[i] += part[i];
      }
    }
  }

 private:
  // Windows and pixels are counted over all images. `along` maps one axis's coordinate and tap.
  template <class Along>
  CK_DEVICE i64 mapped(i64 index, i64 tap, bool to_pixel, Along along) const {
    const Axis* axes[] = {&geometry_.width, &geometry_.height, &geometry_.depth};
    i64 result = 0, pitch = 1;
    for (const Axis* axis : axes) {
      const i64 count = to_pixel ? axis->size : axis->windows;
      const i64 given = take_digit(index, to_pixel ? axis->windows : axis->size);
      const i64 own = along(*axis, given, take_digit(tap, axis->taps));
      if (!is_within(own, count)) return none;
      result += own * pitch;
      pitch *= count;
    }
    return index * pitch + result;
  }

  CK_DEVICE i64 pixel_under(i64 window, i64 tap) const {
    return mapped(window, tap, true,
                  [](const Axis& axis, i64 w, i64 t) { return axis.pixel(w, t); });
  }

  CK_DEVICE i64 window_over(i64 pixel, i64 tap) const {
    return mapped(pixel, tap, false, [](const Axis& axis, i64 p, i64 t) {
      const i64 distance = p - axis.pixel(0, t);
      return distance % axis.stride.value == 0 ? distance / axis.stride.value : none;
    });
  }

  // Adds a row of `b`, times one channel of a pixel in each column's own group.
  CK_DEVICE void add_scaled(i64 pixel, i64 channel, i64 b_row, T* __restrict sums) const {
    const i64 features = problem_.features;
    for (i64 group = first_ / features; group * features < end_; ++group) {
      const T factor = at(a_, pixel, group * geometry_.channels.value + channel);
      const i64 stop = min((group + 1) * features, end_);
      for (i64 column = max(group * features, first_); column < stop; ++column) {
        sums[column - first_] += factor * at(b_, b_row, column);
      }
    }
  }

  // Adds to each channel the product of its group's features with its row of the tap's weights.
  CK_DEVICE void add_dots(i64 window, i64 tap, T* sums) const {
    const i64 features = problem_.features, channels = geometry_.channels;
    for (i64 column = first_; column < end_; ++column) {
      const i64 start = column / channels * features, b_row = tap * channels + column % channels;
      T dot = 0;
      for (i64 i = start; i < start + features; ++i) dot += at(a_, window, i) * at(b_, b_row, i);
      sums[column - first_] += dot;
    }
  }

  template <class Source>
  static CK_DEVICE T at(const Source& matrix, i64 row, i64 column) {
    return cpu_gemm::value_at<T>(matrix, matrix.index(row, column));
  }

  const Problem& problem_;
  const rearrange::Geometry<i64> geometry_;
  const typename Problem::A a_;
  const typename Problem::B b_;
  const i64 first_, end_;  // of the tile's columns
};

}  // namespace cpu_conv

template <class Problem>
CK_DEVICE void conv_task(const Problem& problem, i64 task) {
  using namespace cpu_gemm;
  const Tile tile = tile_of(problem, task);
  const cpu_conv::Rows<Problem> rows(problem, tile);
  alignas(64) typename Problem::Accumulator sums[Problem::tile_m][Problem::tile_n] = {};
  for (int i = 0; i < tile.rows; ++i) rows.add_row(tile.first_row + i, sums[i]);
  finish(problem, tile, [&](int row, int first) {
    return Epilogue<Problem>::template collect<granule>(first, [&](auto length, int, int column) {
      return load_vec<length.value>(sums[row] + column);
    });
  });
}

}  // namespace ck
