// A tile's pixels in shared memory, with the channels of some groups. Matrix units read their
// windows from there, at a window's offset plus a tap's, so no columns are ever laid out.

#pragma once

#include "arch/matrix_unit.h"
#include "kernels/conv/stencil.h"
#include "kernels/gemm/matrix.h"

namespace ck::conv {

// A position in a box of pixels, or of windows.
struct Point {
  u32 z, y, x;

  static CK_DEVICE Point at(u32 index, u32 height, u32 width) {
    return {index / width / height, index / width % height, index % width};
  }
};

// `Layout` gives `depth`, `height` and `width`; the `groups`, each of whose `channels` are `padded`
// with zeros; and the `pitch` of a pixel. A line is dealt into `planes`, so that the windows of
// that stride are neighbours.
template <class T, class Layout>
class alignas(16) Patch {
  static constexpr u32 plane_width = ceil_div(Layout::width, Layout::planes);
  static constexpr u32 line = Layout::planes * plane_width;
  static constexpr u32 zeros = Layout::depth * Layout::height * line * Layout::pitch * sizeof(T);
  static constexpr int zero_count = max(Layout::pitch, 16 / int{sizeof(T)});

 public:
  static constexpr int chunk = access_bytes(Layout::padded * sizeof(T)) / sizeof(T);

  // Offsets count bytes. With this added, `at_or_zeros` gives a pixel of zeros. That stands in for
  // a tap or a window that does not exist: a factor of zero would not stop a NaN.
  static constexpr u32 nowhere = 1u << 30;

  static CK_DEVICE u32 offset(Point p, u32 element = 0) {
    const u32 x = p.x % Layout::planes * plane_width + p.x / Layout::planes;
    return (((p.z * Layout::height + p.y) * line + x) * Layout::pitch + element) * sizeof(T);
  }

  CK_DEVICE T* at(u32 offset) { return reinterpret_cast<T*>(bytes_ + offset); }
  CK_DEVICE T* at_or_zeros(u32 offset) { return at(min(offset, u32{zeros})); }

  template <int threads>
  CK_DEVICE void clear_zeros() {
    for (int i = thread_index(); i < zero_count; i += threads) store(at(zeros) + i, T{});
  }

  // Starts to bring in `box`, from `channel` on. It is there after `await_patches`. A thread keeps
  // to one chunk of a line and walks down, so that its addresses are constant steps apart.
  template <int threads, class Source>
  CK_DEVICE void fill(const Source& source, const Box& box, int channel) {
    constexpr int alignment = min(Source::alignment, Layout::channels & -Layout::channels);
    constexpr u32 per_group = Layout::padded / chunk, per_pixel = Layout::groups * per_group;
    constexpr u32 per_line = Layout::width * per_pixel;
    constexpr u32 apart = min(max(threads / per_line, 1u), u32{Layout::height});

    const Matrix<const T, alignment, true, true> matrix{source.data, source.offset,
                                                        source.row_stride};
    CK_NO_UNROLL
    for (u32 i = thread_index(); i < Layout::depth * apart * per_line; i += threads) {
      const u32 group = i % per_pixel / per_group, within = i % per_group * chunk;
      const Point p = Point::at(i / per_pixel, apart, Layout::width);
      const i64 index =
          matrix.index(box.row(p.z, p.y, p.x), channel + group * Layout::channels + within);
      const bool exists = box.z.contains_any(p.z) && box.x.contains_any(p.x);
      fill_column<apart>(matrix.moved(index), box, p.y, exists ? Layout::channels - within : 0,
                         at(offset(p, group * Layout::padded + within)));
    }
  }

 private:
  // Copies the first `count` values of one chunk, in every `apart`-th line from `top` on.
  template <int apart, class Source>
  static CK_DEVICE void fill_column(const Source& source, const Box& box, int top, int count,
                                    T* target) {
    constexpr bool is_async = !is_amd && Source::alignment * sizeof(T) == 16;
    constexpr int turns = ceil_div(Layout::height, apart);
    constexpr int together = ceil_div(turns, ceil_div(turns, 8));
    const i64 source_step = (box.row(0, apart, 0) - box.row(0, 0, 0)) * source.row_stride;
    constexpr int target_step = apart * line * Layout::pitch;

    CK_UNROLL
    for (int first = 0; first < turns; first += together) {
      const int end = min(first + together, turns);
      const auto is_own = [&](int j) { return j < turns - 1 || top + j * apart < Layout::height; };
      Vec<T, chunk> values[together];
      CK_UNROLL
      for (int j = first; j < end; ++j) {
        const bool exists = is_own(j) && box.y.contains_any(top + j * apart);
        if constexpr (is_async) {
          const T* from = source.address(j * source_step);
          if (is_own(j)) copy_async(target + j * target_step, from, exists && count > 0);
        } else {
          values[j - first] = source.template read<chunk>(j * source_step, exists ? count : 0);
        }
      }
      CK_UNROLL
      for (int j = first; j < end; ++j) {
        if (!is_async && is_own(j)) store_vec(target + j * target_step, values[j - first]);
      }
    }
  }

  u8 bytes_[zeros + zero_count * sizeof(T)];
};

template <class Problem>
CK_DEVICE u32 window_offset(Point window) {
  return Patch<typename Problem::Unit::A, typename Problem::Image>::offset(
      {window.z * Problem::depth().down, window.y * Problem::height().down,
       window.x * Problem::width().down});
}

CK_DEVICE void await_patches() {
  close_copy_group();
  await_copy_groups<0>();
  sync_block();
}

// What a block computes: the tiles from `part` on, `problem.parts` apart, for one slice of the
// result's columns. That is `block_columns` of each of `block_groups` groups.
template <class Problem>
struct Slice {
  static constexpr u32 columns = Problem::block_groups * Problem::block_columns;
  u32 batch, part, column;

  CK_DEVICE explicit Slice(const Problem& problem) : batch(block_index()) {
    column = take_digit<u32>(batch, Problem::n / columns) * columns;
    part = take_digit<u32>(batch, problem.parts);
  }

  // The first of the channels that those columns sum over.
  CK_DEVICE int channel() const {
    return column / Problem::group_columns * Problem::Image::channels;
  }
};

}  // namespace ck::conv
