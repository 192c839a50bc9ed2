// Rearranges channels-first planes, with the geometry known at compile time.
//
// There a row of the image and a row of windows are both contiguous, but shifted and strided
// against each other. So a thread takes `Problem::run` neighbouring windows, moves both sides in
// aligned vectors, and does the shifting and striding by the choice of registers.

#pragma once

#include "kernels/rearrange/staging.h"
#include "kernels/rearrange/values.h"

namespace ck::rearrange {

// Reads the elements of a row from `origin + first` on, with zeros beyond its `size`. Both `origin`
// and `size` are multiples of `vector`.
template <int first, int vector, int count, class Element>
CK_DEVICE void read_span(Element (&span)[count], const Element* row, int origin, int size,
                         bool row_exists) {
  CK_UNROLL
  for (int start = floor_div(first, vector) * vector; start < first + count; start += vector) {
    Vec<Element, vector> values{};
    if (row_exists && is_within(origin + start, size)) {
      values = load_vec<vector>(row + origin + start);
    }
    CK_UNROLL
    for (int i = 0; i < vector; ++i) {
      if (is_within(start + i - first, count)) span[start + i - first] = values[i];
    }
  }
}

// Makes the taps of `Problem::rows` rows of a run of windows, and passes each vector to
// `write(offset, values, tap)`. The runs are numbered, and the offsets counted, through the chunk;
// the taps count from the run's first.
template <class Problem, class Write>
CK_DEVICE void unfold_run(const Problem& problem, Chunk chunk, int index, Write write) {
  using Element = typename Problem::Element;
  constexpr Geometry<int> geometry = Problem::geometry();
  constexpr Axis<int> depth = geometry.depth, height = geometry.height, width = geometry.width;
  constexpr int run = Problem::run, rows = Problem::rows;
  constexpr int span = width.pixel(run - 1, width.taps - 1) - width.pixel(0, 0) + 1;

  const int window_x = take_digit(index, width.windows / run) * run;
  const int window_y = take_digit(index, height.windows);
  const int window_z = take_digit(index, depth.windows);
  const int first_tap_y = take_digit(index, height.taps / rows) * rows;
  const int tap_z = take_digit(index, depth.taps);
  if (index >= chunk.images) return;
  const Element* plane = problem.image + (chunk.first + index) * geometry.image_size;
  const i64 first = index * geometry.columns_size + tap_z * depth.tap_pitch +
                    first_tap_y * height.tap_pitch + window_z * depth.window_pitch +
                    window_y * height.window_pitch + window_x;

  const int z = depth.pixel(window_z, tap_z);
  Element pixels[rows][span];
  CK_UNROLL
  for (int row = 0; row < rows; ++row) {
    const int y = height.pixel(window_y, first_tap_y + row);
    read_span<-width.padding, Problem::image_vector>(
        pixels[row], plane + geometry.image_offset(0, z, y, 0), window_x * width.stride, width.size,
        depth.contains(z) && height.contains(y));
    CK_UNROLL
    for (int i = 0; i < span; ++i) {
      pixels[row][i] = share<Problem>(pixels[row][i], geometry, z, y, width.pixel(window_x, 0) + i);
    }
  }
  CK_UNROLL
  for (int row = 0; row < rows; ++row) {
    CK_UNROLL
    for (int tap = 0; tap < width.taps.value; ++tap) {
      Vec<Element, run> values;
      CK_UNROLL
      for (int i = 0; i < run; ++i) {
        values[i] = pixels[row][i * width.stride + tap * width.dilation];
      }
      write(first + row * height.tap_pitch + tap * width.tap_pitch, values, row * width.taps + tap);
    }
  }
}

// For short runs in planes of many windows. A block takes `Problem::staged_runs` neighbouring runs,
// each of whose taps makes a segment of the result.
template <class Problem>
CK_DEVICE void unfold_part_of_plane(const Problem& problem, Chunk chunk) {
  constexpr Geometry<int> geometry = Problem::geometry();
  constexpr int run = Problem::run, block_runs = Problem::staged_runs;
  constexpr int windows = geometry.width.tap_pitch, taps = Problem::rows * geometry.width.taps;
  using Staged = Segment<typename Problem::Element, block_runs * run, block_runs * run, windows>;

  int tap_rows = block_index();
  const int first_run = take_digit(tap_rows, ceil_div(windows / run, block_runs)) * block_runs;
  const int first = tap_rows * taps * windows + first_run * run;
  if (first >= int(chunk.images) * geometry.columns_size) return;
  const int runs = min(block_runs, windows / run - first_run);
  const auto offset = [&](int tap) {
    return chunk.first * geometry.columns_size + (first + tap * windows);
  };
  auto& segments = shared<Staged[taps]>();

  share_out<Problem::threads, block_runs>([&](int number) {
    if (number >= runs) return;
    unfold_run(problem, chunk, tap_rows * (windows / run) + first_run + number,
               [&](i64, auto values, int tap) {
                 store_vec(segments[tap].begin(offset(tap)) + number * run, values);
               });
  });
  sync_block();
  share_out<Problem::threads, taps * Staged::vectors>([&](int tap) {
    const int number = take_digit(tap, Staged::vectors);
    segments[tap].write(number, problem.columns, offset(tap), runs * run);
  });
}

template <class Problem>
CK_DEVICE void planar_image_to_column(const Problem& problem) {
  constexpr Geometry<int> geometry = Problem::geometry();
  const Chunk chunk = chunk_at(problem, block_index_y());
  const i64 chunk_offset = chunk.first * geometry.columns_size;

  if constexpr (Problem::staged_runs == 0) {
    unfold_run(problem, chunk, block_index() * Problem::threads + thread_index(),
               [&](i64 offset, auto values, int) {
                 store_vec(problem.columns + chunk_offset + offset, values);
               });
  } else if constexpr (Problem::splits_planes) {
    unfold_part_of_plane(problem, chunk);
  } else {
    // The runs are short, but those of a block take in all the windows of their rows of taps, and
    // so make one segment of the result.
    constexpr int capacity =
        Problem::staged_runs * Problem::run * Problem::rows * geometry.width.taps;
    using Staged = Segment<typename Problem::Element, capacity, capacity, geometry.columns_size>;
    Staged& segment = shared<Staged>();
    const int first = block_index() * capacity;
    auto* staged = segment.begin(chunk_offset + first);
    if (thread_index() < Problem::staged_runs) {
      unfold_run(
          problem, chunk, block_index() * Problem::staged_runs + thread_index(),
          [&](int offset, auto values, int) { store_vec(staged + (offset - first), values); });
    }
    sync_block();
    const int length = min(capacity, int(chunk.images) * geometry.columns_size - first);
    share_out<Problem::threads, Staged::vectors>(
        [&](int number) { segment.write(number, problem.columns, chunk_offset + first, length); });
  }
}

// Adds one row of the window to the `run` strides of pixels that begin at stride number `origin`.
template <class Problem, class Sum, int count, class Element>
CK_DEVICE void add_taps(Sum (&sums)[count], const Element* row, int origin, bool row_exists) {
  static_for<Problem::geometry().width.taps.value>([&](auto tap) {
    constexpr Axis<int> width = Problem::geometry().width;
    constexpr int reach = width.pixel(0, decltype(tap){}), shift = floor_div(reach, width.stride);
    Element values[Problem::run];
    read_span<-shift, Problem::run>(values, row + tap * width.tap_pitch, origin, width.windows,
                                    row_exists);
    CK_UNROLL
    for (int i = 0; i < Problem::run; ++i) {
      sums[reach + (i - shift) * width.stride] += convert<Sum>(values[i]);
    }
  });
}

// The `Problem::run` strides of one row of the image that a thread sums.
template <class Problem>
struct Stretch {
  static constexpr int pixels = Problem::run * Problem::geometry().width.stride;

  i64 plane;
  int z, y, origin;  // the origin counts strides
  bool exists;

  // Neighbouring threads take rows a stride apart, since those lie side by side in the columns.
  CK_DEVICE Stretch(const Problem& problem, int thread) {
    constexpr Geometry<int> geometry = Problem::geometry();
    constexpr Axis<int> height = geometry.height;
    const Chunk chunk = chunk_at(problem, block_index_y());
    int index = block_index() * Problem::threads + thread;
    origin = take_digit(index, ceil_div(geometry.width.size.value, pixels)) * Problem::run;
    y = take_digit(index, ceil_div(height.size.value, height.stride.value)) * height.stride;
    y += take_digit(index, height.stride);
    z = take_digit(index, geometry.depth.size);
    plane = chunk.first + index;
    exists = index < chunk.images && y < height.size;
  }

  template <class Values>
  CK_DEVICE void write(const Problem& problem, int start, const Values& values) const {
    constexpr Geometry<int> geometry = Problem::geometry();
    const int x = origin * geometry.width.stride + start;
    if (!exists || x >= geometry.width.size) return;
    store_vec(problem.image + plane * geometry.image_size + geometry.image_offset(0, z, y, x),
              values);
  }
};

// The loads for `Problem::rows` rows of the window are in flight at once.
template <class Problem>
CK_DEVICE void planar_column_to_image(const Problem& problem) {
  using Element = typename Problem::Element;
  using Sum = typename Problem::Sum;
  constexpr Geometry<int> geometry = Problem::geometry();
  constexpr Axis<int> depth = geometry.depth, height = geometry.height;
  constexpr int vector = Problem::image_vector, vectors = Stretch<Problem>::pixels / vector;

  const Stretch<Problem> own(problem, thread_index());
  const Element* columns = problem.columns + own.plane * geometry.columns_size;
  const Cover<int> through = depth.cover(own.z), down = height.cover(own.y);
  Sum sums[vectors * vector] = {};
  CK_NO_UNROLL
  for (int step = 0; step < depth.overlap * height.overlap; step += Problem::rows) {
    const int k = step / height.overlap;
    CK_UNROLL
    for (int row = 0; row < Problem::rows; ++row) {
      const int j = step % height.overlap + row;
      add_taps<Problem>(sums,
                        columns + (depth.column_offset(through, k) + height.column_offset(down, j)),
                        own.origin, own.exists && k < through.count && j < down.count);
    }
  }
  const auto result = [&](int start) {
    Vec<Sum, vector> values;
    CK_UNROLL
    for (int i = 0; i < vector; ++i) {
      const int x = own.origin * geometry.width.stride + start + i;
      values[i] = sums[start + i];
      if (Problem::mean) values[i] = average(values[i], geometry.coverage(own.z, own.y, x));
    }
    return rounded<Problem>(values);
  };

  if constexpr (vectors > 2) {
    // With long stretches, one store of a wave would be scattered. So the block deals its vectors
    // out again, in the image's order. An odd pitch spreads them over the banks.
    auto& stretches = shared<Vec<Element, vector>[Problem::threads][vectors | 1]>();
    CK_UNROLL
    for (int i = 0; i < vectors; ++i) store(&stretches[thread_index()][i], result(i * vector));
    sync_block();
    share_out<Problem::threads, Problem::threads * vectors>([&](int owner) {
      const int i = take_digit(owner, vectors);
      Stretch<Problem>(problem, owner).write(problem, i * vector, load(&stretches[owner][i]));
    });
  } else {
    CK_UNROLL
    for (int i = 0; i < vectors; ++i) own.write(problem, i * vector, result(i * vector));
  }
}

}  // namespace ck::rearrange
