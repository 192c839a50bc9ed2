// Rearranges any geometry, known at compile time or not. A thread gathers whole vectors of channels
// for consecutive places in the result, which is as fast as a copy once a vector has 16 bytes.
//
// Here the geometry counts channels, and so all offsets, in vectors of `Problem::vector` elements.

#pragma once

#include "arch/device.h"
#include "kernels/rearrange/values.h"

namespace ck::rearrange {

// The place in its chunk of the result of this thread's vector number `i`.
template <class Problem>
CK_DEVICE typename Problem::Int result_index(int i) {
  using Int = typename Problem::Int;
  return (Int(block_index()) * Problem::per_thread + i) * Problem::threads + thread_index();
}

template <class Problem, class Element, class Int>
CK_DEVICE auto read_tap(const Geometry<Int>& geometry, const Element* images, Int index) {
  const auto &depth = geometry.depth, &height = geometry.height, &width = geometry.width;
  const Int channel = take_digit(index, geometry.channels);
  Int window_x = 0, window_y = 0, window_z = 0, group = 0;
  const auto take_window = [&] {
    window_x = take_digit(index, width.windows);
    window_y = take_digit(index, height.windows);
    window_z = take_digit(index, depth.windows);
  };
  if (geometry.taps_first) take_window();
  const Int tap_x = take_digit(index, width.taps);
  const Int tap_y = take_digit(index, height.taps);
  const Int tap_z = take_digit(index, depth.taps);
  if (!geometry.taps_first) {
    group = take_digit(index, geometry.groups);
    take_window();
  }

  const Int z = depth.pixel(window_z, tap_z);
  const Int y = height.pixel(window_y, tap_y);
  const Int x = width.pixel(window_x, tap_x);
  Vec<Element, Problem::vector> values{};
  if (geometry.contains(z, y, x)) {
    const i64 offset = geometry.image_offset(index, z, y, x, group, channel);
    values = load_vec<Problem::vector>(images + offset * Problem::vector);
    CK_UNROLL
    for (int i = 0; i < Problem::vector; ++i) {
      values[i] = share<Problem>(values[i], geometry, z, y, x);
    }
  }
  return values;
}

template <class Problem, class Element, class Int>
CK_DEVICE auto sum_taps(const Problem& problem, const Geometry<Int>& geometry,
                        const Element* columns, Int index) {
  const auto &depth = geometry.depth, &height = geometry.height, &width = geometry.width;
  const Int channel = take_digit(index, geometry.channels);
  const Int group = take_digit(index, geometry.groups);
  const Cover<Int> across = width.cover(take_digit(index, width.size));
  const Cover<Int> down = height.cover(take_digit(index, height.size));
  const Cover<Int> through = depth.cover(take_digit(index, depth.size));
  const Int first = index * geometry.columns_size + group * geometry.group_pitch + channel;

  // Loops as long as the largest cover unroll where that is known, and their loads then overlap.
  Vec<typename Problem::Sum, Problem::vector> sums{};
  for (Int k = 0; k < depth.overlap; ++k) {
    for (Int j = 0; j < height.overlap; ++j) {
      for (Int i = 0; i < width.overlap; ++i) {
        Vec<Element, Problem::vector> values{};
        if (k < through.count && j < down.count && i < across.count) {
          const i64 offset = first + depth.column_offset(through, k) +
                             height.column_offset(down, j) + width.column_offset(across, i);
          values = load_vec<Problem::vector>(columns + offset * Problem::vector);
        }
        accumulate(sums, values);
      }
    }
  }
  if (problem.mean) {
    CK_UNROLL
    for (int i = 0; i < Problem::vector; ++i) {
      sums[i] = average(sums[i], through.count * down.count * across.count);
    }
  }
  return rounded<Problem>(sums);
}

// Fills this thread's places among the first `size` of `result`. All reads precede the writes,
// which the compiler could not move them past.
template <class Problem, class Element, class Gather>
CK_DEVICE void fill(Element* result, typename Problem::Int size, Gather gather) {
  Vec<Element, Problem::vector> values[Problem::per_thread];
  CK_UNROLL
  for (int i = 0; i < Problem::per_thread; ++i) {
    values[i] = gather(min(result_index<Problem>(i), size - 1));
  }
  CK_UNROLL
  for (int i = 0; i < Problem::per_thread; ++i) {
    const auto index = result_index<Problem>(i);
    if (index < size) store_vec(result + i64(index) * Problem::vector, values[i]);
  }
}

template <class Problem>
CK_DEVICE void direct_image_to_column(const Problem& problem) {
  using Int = typename Problem::Int;
  const Geometry<Int> geometry = problem.geometry();
  const Chunk chunk = chunk_at(problem, block_index_y());
  const auto* images = problem.image + chunk.first * geometry.image_size * Problem::vector;
  fill<Problem>(problem.columns + chunk.first * geometry.columns_size * Problem::vector,
                Int(chunk.images) * geometry.columns_size,
                [&](Int index) { return read_tap<Problem>(geometry, images, index); });
}

template <class Problem>
CK_DEVICE void direct_column_to_image(const Problem& problem) {
  using Int = typename Problem::Int;
  const Geometry<Int> geometry = problem.geometry();
  const Chunk chunk = chunk_at(problem, block_index_y());
  const auto* columns = problem.columns + chunk.first * geometry.columns_size * Problem::vector;
  fill<Problem>(problem.image + chunk.first * geometry.image_size * Problem::vector,
                Int(chunk.images) * geometry.image_size,
                [&](Int index) { return sum_taps(problem, geometry, columns, index); });
}

}  // namespace ck::rearrange
