// `image_to_column` and `column_to_image` on the CPU, for any geometry, known at compile time or
// not.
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

  // Calls `inside(i, place)` for each element whose place is from `first` to `end`, and
  // `outside(i)` for the others.
  template <class Inside, class Outside>
  CK_DEVICE void clip(Int first, Int end, Inside inside, Outside outside) const {
    if (place >= first && place + (count - 1) * step < end) return visit(0, count, inside);
    const Int entry = count_before(first), exit = count_before(end);
    for (Int i = 0; i < entry; ++i) outside(i);
    visit(entry, exit, inside);
    for (Int i = exit; i < count; ++i) outside(i);
  }

 private:
  CK_DEVICE Int count_before(Int limit) const {
    const Int distance = max(limit - place, Int(0));
    return min(step == 1 ? distance : ceil_div(distance, step), count);
  }

  // Only loops with a constant step vectorise.
  template <class Body>
  CK_DEVICE void visit(i64 first, i64 end, Body body) const {
    if (step == 1) {
      for (i64 i = first; i < end; ++i) body(i, place + i);
    } else if (step == 2) {
      for (i64 i = first; i < end; ++i) body(i, place + 2 * i);
    } else {
      for (i64 i = first; i < end; ++i) body(i, place + i * step);
    }
  }
};

// Calls `body` on the longest runs that make up one row of the windows from `first` to `end`. Where
// a run lies within a window, it takes the windows in `passes` interleaved sets.
template <class Int, class Body>
CK_DEVICE void for_each_run(const Geometry<Int>& geometry, Int first, Int end, Int passes,
                            Body body) {
  const Axis<Int>& width = geometry.width;
  const Int channels = geometry.channels, pixel = geometry.groups * channels;
  if (geometry.taps_first && channels == 1) {
    CK_UNROLL
    for (Int tap = 0; tap < width.taps.value; ++tap) {
      body(Run<Int>{tap * width.tap_pitch + first, end - first, width.pixel(first, tap),
                    width.stride});
    }
    return;
  }
  const bool taps_adjoin =
      width.dilation == 1 && width.tap_pitch == channels && geometry.groups == 1;
  const Int taps_per_run = taps_adjoin ? width.taps.value : 1;
  for (Int pass = 0; pass < passes; ++pass) {
    for (Int window = first + pass; window < end; window += passes) {
      for (Int tap = 0; tap < width.taps; tap += taps_per_run) {
        for (Int group = 0; group < geometry.groups; ++group) {
          body(Run<Int>{
              window * width.window_pitch + group * geometry.group_pitch + tap * width.tap_pitch,
              taps_per_run * channels, width.pixel(window, tap) * pixel + group * channels, 1});
        }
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

// A piece is `problem.piece` windows.
template <class Problem>
void cpu_image_to_column(const Problem& problem, i64 task) {
  using Element = typename Problem::Element;
  using Int = typename Problem::Int;
  const Geometry<Int> geometry = problem.geometry();
  const auto &depth = geometry.depth, &height = geometry.height, &width = geometry.width;
  const Int pixel = geometry.groups * geometry.channels;

  const auto copy_row = [&](Element* __restrict taps, const Element* __restrict image, Int z, Int y,
                            Int first, Int end) {
    const bool exists = depth.contains(z) && height.contains(y);
    const Int row = geometry.image_offset(0, z, y, 0), length = exists ? width.size * pixel : 0;
    for_each_run(geometry, first, end, Int(1), [&](Run<Int> run) {
      const auto copy = [&](i64 i, i64 place) {
        taps[run.column + i] =
            share<Problem>(image[row + place], geometry, z, y, Int(place) / pixel);
      };
      run.clip(0, length, copy, [&](i64 i) { taps[run.column + i] = {}; });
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

  // A load that straddles two recent stores stalls, so overlapping short runs are kept apart.
  const Int passes = pixel % 16 == 0 ? 1 : width.overlap;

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
        for_each_run(geometry, first_window, end_window, passes, [&](Run<Int> run) {
          const auto add = [&](i64 i, i64 place) {
            sums[place - first] += convert<Sum>(taps[run.column + i]);
          };
          run.clip(first, end, add, [](i64) {});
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
