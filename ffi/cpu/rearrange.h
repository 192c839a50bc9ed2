// `image_to_column` and `column_to_image` on the CPU, for any geometry.
//
// Both go through their result row by row, in pieces that stay in the first-level cache. A task
// takes a fixed range of pieces, so no result depends on the number of threads.
#pragma once

#include "cpu/kernel.h"
#include "kernels/rearrange/values.h"

namespace ck::rearrange {

// Consecutive elements of the columns, and where they lie in a row of the image.
template <class Int>
struct Run {
  Int column, count;
  Int place, step;  // may begin and end in the padding

  // How many of the elements lie before the place `limit`.
  CK_DEVICE Int before(Int limit) const {
    const Int distance = max(limit - place, Int(0));
    return min(step == 1 ? distance : ceil_div(distance, step), count);
  }
};

// Calls `body` on the longest runs that make up one row of the windows from `first` to `end`.
template <class Int, class Body>
CK_DEVICE void for_each_run(const Geometry<Int>& geometry, Int first, Int end, Body body) {
  const Axis<Int>& width = geometry.width;
  const Int channels = geometry.channels, pixel = geometry.groups * channels;
  if (geometry.taps_first && channels == 1) {
    for (Int tap = 0; tap < width.taps; ++tap) {
      body(Run<Int>{tap * width.tap_pitch + first, end - first, width.pixel(first, tap),
                    width.stride});
    }
    return;
  }
  const bool taps_adjoin = width.dilation == 1 && width.tap_pitch == pixel;
  const Int taps_per_run = taps_adjoin && geometry.groups == 1 ? width.taps.value : 1;
  for (Int window = first; window < end; ++window) {
    for (Int tap = 0; tap < width.taps; tap += taps_per_run) {
      for (Int group = 0; group < geometry.groups; ++group) {
        body(Run<Int>{
            window * width.window_pitch + group * geometry.group_pitch + tap * width.tap_pitch,
            taps_per_run * channels, width.pixel(window, tap) * pixel + group * channels, 1});
      }
    }
  }
}

// Calls `body(image, z, y, first, end)` on this task's pieces of rows that are `length` long.
template <class Problem, class Int, class Body>
CK_DEVICE void for_each_piece(const Problem& problem, i64 task, Divisor<Int> depth,
                              Divisor<Int> height, Int length, Body body) {
  const Int piece = problem.piece, per_row = ceil_div(length, piece);
  const i64 per_image = i64(depth) * height * per_row;
  const i64 end = min((task + 1) * problem.task_pieces, problem.images * per_image);
  for (i64 number = task * problem.task_pieces; number < end; ++number) {
    Int index = number % per_image;
    const Int first = take_digit(index, per_row) * piece, y = take_digit(index, height);
    body(number / per_image, index, y, first, min(first + piece, length));
  }
}

// Calls `body(i, i * step)` for i from `first` to `end`. Loops with a constant step vectorise.
template <class Int, class Body>
CK_DEVICE void strided_for(Int first, Int end, Int step, Body body) {
  if (step == 1) {
    for (i64 i = first; i < end; ++i) body(i, i);
  } else if (step == 2) {
    for (i64 i = first; i < end; ++i) body(i, 2 * i);
  } else {
    for (i64 i = first; i < end; ++i) body(i, i * step);
  }
}

// A piece is `problem.piece` windows.
template <class Problem>
void cpu_image_to_column(const Problem& problem, i64 task) {
  using Element = typename Problem::Element;
  using Int = typename Problem::Int;
  const Geometry<Int> geometry = problem.geometry();
  const auto &depth = geometry.depth, &height = geometry.height, &width = geometry.width;
  const Int pixel = geometry.groups * geometry.channels;

  const auto copy_row = [&](Element* taps, const Element* image, Int z, Int y, Int first, Int end) {
    const bool exists = depth.contains(z) && height.contains(y);
    const Int row = geometry.image_offset(0, z, y, 0), length = exists ? width.size * pixel : 0;
    for_each_run(geometry, first, end, [&](Run<Int> run) {
      const Int entry = run.before(0), exit = run.before(length);
      Element* __restrict target = taps + run.column;
      const Element* __restrict source = image + row + run.place;
      for (Int i = 0; i < entry; ++i) target[i] = {};
      strided_for(entry, exit, run.step, [&](i64 i, i64 offset) {
        target[i] = share<Problem>(source[offset], geometry, z, y, Int(run.place + offset) / pixel);
      });
      for (Int i = exit; i < run.count; ++i) target[i] = {};
    });
  };
  const auto copy_piece = [&](i64 image, Int window_z, Int window_y, Int first, Int end) {
    Element* columns = problem.columns + image * geometry.columns_size +
                       window_z * depth.window_pitch + window_y * height.window_pitch;
    for (Int tap_z = 0; tap_z < depth.taps; ++tap_z) {
      for (Int tap_y = 0; tap_y < height.taps; ++tap_y) {
        copy_row(columns + tap_z * depth.tap_pitch + tap_y * height.tap_pitch,
                 problem.image + image * geometry.image_size, depth.pixel(window_z, tap_z),
                 height.pixel(window_y, tap_y), first, end);
      }
    }
  };
  for_each_piece(problem, task, depth.windows, height.windows, width.windows.value, copy_piece);
}

// A piece is `problem.piece` elements of the image, and at most `Problem::max_piece`.
template <class Problem>
void cpu_column_to_image(const Problem& problem, i64 task) {
  using Element = typename Problem::Element;
  using Sum = typename Problem::Sum;
  using Int = typename Problem::Int;
  const Geometry<Int> geometry = problem.geometry();
  const auto &depth = geometry.depth, &height = geometry.height, &width = geometry.width;
  const Int pixel = geometry.groups * geometry.channels;

  const auto sum_piece = [&](i64 image, Int z, Int y, Int first, Int end) {
    // The windows that reach from the piece's first pixel to its last.
    const auto windows_up_to = [&](Int x) {
      return x < 0 ? 0 : min(width.stride.divide(x) + 1, width.windows.value);
    };
    const Int first_window = windows_up_to(first / pixel - 1 - width.pixel(0, width.taps - 1));
    const Int end_window = windows_up_to((end - 1) / pixel + width.padding);

    Sum sums[Problem::max_piece];
    for (Int i = 0; i < end - first; ++i) sums[i] = 0;
    const Cover<Int> through = depth.cover(z), down = height.cover(y);
    for (Int k = 0; k < through.count; ++k) {
      for (Int j = 0; j < down.count; ++j) {
        const Element* taps = problem.columns + image * geometry.columns_size +
                              depth.column_offset(through, k) + height.column_offset(down, j);
        for_each_run(geometry, first_window, end_window, [&](Run<Int> run) {
          strided_for(run.before(first), run.before(end), run.step, [&](i64 i, i64 offset) {
            sums[run.place - first + offset] += convert<Sum>(taps[run.column + i]);
          });
        });
      }
    }
    for (Int i = first; problem.mean && i < end; ++i) {
      const Int coverage = through.count * down.count * width.cover(i / pixel).count;
      sums[i - first] = average(sums[i - first], coverage);
    }
    Element* row = problem.image + image * geometry.image_size + geometry.image_offset(0, z, y, 0);
    for (Int i = first; i < end; ++i) row[i] = rounded<Problem>(sums[i - first]);
  };
  for_each_piece(problem, task, depth.size, height.size, width.size * pixel, sum_piece);
}

}  // namespace ck::rearrange
