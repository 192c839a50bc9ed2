// `image_to_column` and `column_to_image` on the CPU, for any geometry.
//
// Both make their result in pieces that stay in the first-level cache. A task takes a fixed range
// of pieces, so no result depends on the number of threads.

#pragma once

#include "arch/cpu_streams.h"
#include "cpu/kernel.h"
#include "cpu/rearrange_blocks.h"
#include "cpu/simd.h"
#include "kernels/rearrange/values.h"

namespace ck::rearrange {

// How far ahead the columns are requested. The hardware's prefetcher stops at each page's end.
constexpr int prefetched_bytes = 4096;

// Calls `body(Index<n>{})` with the most lanes, up to `most`, that a run of `length` fills.
template <int most, class Body>
CK_DEVICE void with_lanes(i64 length, Body body) {
  if (length >= most) return body(Index<most>{});
  if constexpr (most > 1) with_lanes<most / 2>(length, body);
}

// Calls `body` on the starts of a run's vectors of `n` lanes, but for the last. That one ends with
// the run, and may overlap the one before.
template <class T, int n, class Body>
CK_DEVICE void for_each_but_last(i64 length, Body body) {
  if constexpr (n == simd::lanes<T>) {
    for (i64 i = 0; i < length - n; i += n) body(i);
  } else if constexpr (n > 1) {
    body(0);
  }
}

// This and `add` stay out of line, since inlining them at each call doubles the time of a compile.
template <class Element>
[[gnu::noinline, gnu::flatten]] void copy(Block block, Element* __restrict columns,
                                          const Element* __restrict pixels) {
  if (block.joins(2)) {
    return block.joined().for_each_run([&](i64 column, i64 place) {
      for (i64 i = 0; i < block.inner.count; ++i) columns[column + i] = pixels[place + 2 * i];
    });
  }
  if (block.joins(1)) block = block.joined();
  with_lanes<simd::lanes<Element>>(block.length, [&](auto n) {
    block.for_each_run([&](i64 column, i64 place) {
      const auto move = [&](i64 i) {
        simd::store(columns + column + i, simd::load<Element, n.value>(pixels + place + i));
      };
      for_each_but_last<Element, n.value>(block.length, move);
      move(block.length - n);
    });
  });
}

// May add a zero to the sum that follows the block's last.
template <class Sum, class Element>
[[gnu::noinline, gnu::flatten]] void add(Block block, const Element* __restrict columns,
                                         Sum* __restrict sums) {
  if (block.joins(2)) {
    return block.joined().for_each_run([&](i64 column, i64 place) {
      for (i64 i = 0; i < block.inner.count; ++i) {
        sums[place + 2 * i] += convert<Sum>(columns[column + i]);
        sums[place + 2 * i + 1] += Sum(0);  // a loop whose stores leave gaps is not vectorised
      }
    });
  }
  if (block.joins(1)) block = block.joined();
  with_lanes<simd::lanes<Sum>>(block.length, [&](auto n) {
    block.for_each_run([&](i64 column, i64 place) {
      const auto total = [&](i64 i) {
        return simd::load<Sum, n.value>(sums + place + i) +
               simd::load<Sum, n.value>(columns + column + i);
      };
      // Taken first, so that what it shares with the vector before it is added once.
      const auto last = total(block.length - n);
      for_each_but_last<Sum, n.value>(block.length, [&](i64 i) {
        __builtin_prefetch(columns + column + i + prefetched_bytes / sizeof(Element));
        simd::store(sums + place + i, total(i));
      });
      simd::store(sums + place + block.length - n, last);
    });
  });
}

// Calls `body(image, z, tile, elements)` on this task's pieces of a result, whose images have these
// sizes. A piece is cut along an axis only if it is one deep along those before.
template <class Problem, class Int, class Body>
CK_DEVICE void for_each_piece(const Problem& problem, i64 task, Int depth, Int height, Int width,
                              Int elements, Body body) {
  const i64 end = min((task + 1) * problem.task_pieces, problem.pieces);
  for (i64 number = task * problem.task_pieces; number < end; ++number) {
    i64 index = number;
    const auto take_range = [&](Int size, i64 step) -> Range<Int> {
      const i64 first = step < size ? take_digit(index, ceil_div(size, step)) * step : 0;
      return {Int(first), Int(min(first + step, size))};
    };
    const Range<Int> part = take_range(elements, problem.piece_elements);
    const Range<Int> x = take_range(width, problem.piece_width);
    const Range<Int> y = take_range(height, problem.piece_height);
    const Int z = take_range(depth, 1).first;
    body(index, z, Tile<Int>{y, x}, part);
  }
}

// Fills a tile of windows, for which `columns` holds the columns of one depth from `origin` on.
// Windows that reach the padding are cleared first.
template <class Problem, class Element, class Int>
CK_DEVICE void unfold_piece(const Geometry<Int>& geometry, const Element* image, Int window_z,
                            Tile<Int> windows, Element* columns, Int origin) {
  const auto &depth = geometry.depth, &height = geometry.height, &width = geometry.width;
  const Pixels<Int> slice = {{{0, height.size}, {0, width.size}},
                             {0, geometry.groups * geometry.channels}};
  const auto clear = [&](Int offset, Int rows, Range<Int> x) {
    if (x.size() == 0) return;
    __builtin_memset(columns + (offset + x.first * width.window_pitch - origin), 0,
                     sizeof(Element) * rows * x.size() * width.window_pitch);
  };
  const auto copy_block = [&](Int tap_z, Block block) {
    const Int z = depth.pixel(window_z, tap_z);
    const Element* pixels = image + geometry.image_offset(0, z, 0, 0);
    block.column += tap_z * depth.tap_pitch - origin;
    if constexpr (Problem::mean) {
      block.for_each_run([&](i64 column, i64 place) {
        for (i64 i = 0; i < block.length; ++i) {
          Int y = (place + i) / slice.elements.end;
          const Int x = take_digit(y, width.size);
          columns[column + i] = share<Problem>(pixels[place + i], geometry, z, y, x);
        }
      });
    } else {
      copy(block, columns, pixels);
    }
  };

  const Range<Int> through = taps_on(depth, window_z, {0, depth.size});
  if (geometry.taps_first) {
    for (Int tap_z = 0, tap = 0; tap_z < depth.taps; ++tap_z) {
      const bool exists = tap_z >= through.first && tap_z < through.end;
      for (Int tap_y = 0; tap_y < height.taps; ++tap_y) {
        for (Int tap_x = 0; tap_x < width.taps; ++tap_x, ++tap) {
          const Block block = block_of_tap(geometry, windows, tap_y, tap_x, slice);
          const bool is_whole = exists && block.outer.count == windows.y.size() &&
                                block.inner.count == windows.x.size();
          const Int offset = tap * width.tap_pitch + windows.y.first * height.window_pitch;
          if (!is_whole) clear(offset, windows.y.size(), windows.x);
          if (exists) copy_block(tap_z, block);
        }
      }
    }
    return;
  }
  const Range<Int> inside =
      windows.x & windows_on(width, Int(0), slice.x) & windows_on(width, width.taps - 1, slice.x);
  for (Int row = windows.y.first; row < windows.y.end; ++row) {
    if (through.size() < depth.taps || taps_on(height, row, slice.y).size() < height.taps) {
      clear(row * height.window_pitch, 1, windows.x);
    } else {
      clear(row * height.window_pitch, 1, {windows.x.first, inside.first});
      clear(row * height.window_pitch, 1, {inside.end, windows.x.end});
    }
    for (Int tap_z = through.first; tap_z < through.end; ++tap_z) {
      for_each_block(geometry, row, windows.x, slice,
                     [&](const Block& block) { copy_block(tap_z, block); });
    }
  }
}

// Copies `count` bytes, and the whole cache lines among them past the caches.
CK_DEVICE void stream(u8* to, const u8* from, i64 count) {
  constexpr int line = native::cache_line;
  const i64 head = min(i64(-reinterpret_cast<u64>(to) % line), count);
  const i64 tail = count - (count - head) % line;
  __builtin_memcpy(to, from, head);
  for (i64 i = head; i < tail; i += line) native::stream_run<line>(to + i, from + i);
  __builtin_memcpy(to + tail, from + tail, count - tail);
}

// A piece is a tile of windows. If the problem `streams`, each is contiguous, and at most
// `Problem::piece_bytes` long.
template <class Problem>
void cpu_image_to_column(const Problem& problem, i64 task) {
  using Element = typename Problem::Element;
  using Int = typename Problem::Int;
  const Geometry<Int> geometry = problem.geometry();
  const auto &depth = geometry.depth, &height = geometry.height, &width = geometry.width;

  const auto make_piece = [&](i64 image, Int window_z, Tile<Int> windows, Range<Int>) {
    const Int origin = windows.y.first * height.window_pitch + windows.x.first * width.window_pitch;
    Element* result =
        problem.columns + image * geometry.columns_size + window_z * depth.window_pitch + origin;
    alignas(64) Element staged[Problem::piece_bytes / sizeof(Element)];
    unfold_piece<Problem>(geometry, problem.image + image * geometry.image_size, window_z, windows,
                          problem.streams ? staged : result, origin);
    if (problem.streams) {
      stream(reinterpret_cast<u8*>(result), reinterpret_cast<u8*>(staged),
             sizeof(Element) * windows.y.size() * windows.x.size() * width.window_pitch);
    }
  };
  for_each_piece<Problem, Int>(problem, task, depth.windows, height.windows, width.windows, 1,
                               make_piece);
  if (problem.streams) native::finish_streaming();
}

// Divides the sums of `pixels` by the number of windows over each, of which `deep` lie along z.
template <int most_sums, class Sum, class Int>
CK_DEVICE void average_piece(Sum* sums, const Geometry<Int>& geometry, const Pixels<Int>& pixels,
                             Int deep) {
  Int across[most_sums];
  for (Int x = pixels.x.first, i = 0; x < pixels.x.end; ++x) {
    const Int count = geometry.width.cover(x).count;
    for (Int j = 0; j < pixels.elements.size(); ++j) across[i++] = count;
  }
  for (Int y = pixels.y.first; y < pixels.y.end; ++y, sums += pixels.row_pitch()) {
    const Int down = deep * geometry.height.cover(y).count;
    for (i64 i = 0; i < pixels.row_pitch(); ++i) sums[i] = average(sums[i], down * across[i]);
  }
}

// A piece is at most `Problem::most_sums` elements of the image.
template <class Problem>
void cpu_column_to_image(const Problem& problem, i64 task) {
  using Element = typename Problem::Element;
  using Sum = typename Problem::Sum;
  using Int = typename Problem::Int;
  const Geometry<Int> geometry = problem.geometry();
  const auto &depth = geometry.depth, &height = geometry.height, &width = geometry.width;

  const auto sum_piece = [&](i64 image, Int z, Tile<Int> tile, Range<Int> elements) {
    const Pixels<Int> pixels = {tile, elements};
    const Tile<Int> windows = {windows_over(height, tile.y), windows_over(width, tile.x)};
    const int size = tile.y.size() * pixels.row_pitch();
    alignas(64) Sum sums[Problem::most_sums + 1];
    for (int i = 0; i <= size; ++i) sums[i] = 0;

    const Cover<Int> through = depth.cover(z);
    for (Int k = 0; k < through.count; ++k) {
      const Element* columns =
          problem.columns + image * geometry.columns_size + depth.column_offset(through, k);
      const auto add_block = [&](const Block& block) { add(block, columns, sums); };
      if (geometry.taps_first) {
        for (Int tap_y = 0; tap_y < height.taps; ++tap_y) {
          for (Int tap_x = 0; tap_x < width.taps; ++tap_x) {
            add_block(block_of_tap(geometry, windows, tap_y, tap_x, pixels));
          }
        }
      } else {
        for (Int row = windows.y.first; row < windows.y.end; ++row) {
          for_each_block(geometry, row, windows.x, pixels, add_block);
        }
      }
    }
    if (problem.mean) average_piece<Problem::most_sums>(sums, geometry, pixels, through.count);

    Element* result = problem.image + image * geometry.image_size +
                      geometry.image_offset(0, z, tile.y.first, tile.x.first) + elements.first;
    for (int i = native::convert_prefix(sums, result, size); i < size; ++i) {
      result[i] = rounded<Problem>(sums[i]);
    }
  };
  for_each_piece<Problem, Int>(problem, task, depth.size, height.size, width.size,
                               geometry.groups * geometry.channels, sum_piece);
}

}  // namespace ck::rearrange
