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

 public:
  // Offsets count bytes. With this as either of its terms, `at` gives a pixel of zeros. That stands
  // in for a tap or a window that does not exist: a factor of zero would not stop a NaN.
  static constexpr u32 nowhere = 1u << 30;

  static CK_DEVICE u32 offset(Point p, u32 element = 0) {
    const u32 x = p.x % Layout::planes * plane_width + p.x / Layout::planes;
    return (((p.z * Layout::height + p.y) * line + x) * Layout::pitch + element) * sizeof(T);
  }

  CK_DEVICE T* at(u32 window, u32 tap) { return element(min(window + tap, u32{zeros})); }

  template <int threads>
  CK_DEVICE void clear_zeros() {
    for (int i = thread_index(); i < Layout::pitch; i += threads) store(element(zeros) + i, T{});
  }

  // Starts to bring in `box`, from `channel` on. It is there after `await_patches`.
  template <int threads, class Source>
  CK_DEVICE void fill(const Source& source, const Box& box, int channel) {
    using Element = typename Source::Element;
    constexpr int chunk = access_bytes(Layout::padded * sizeof(T)) / sizeof(T);
    constexpr int alignment = min(Source::alignment, Layout::channels & -Layout::channels);
    constexpr u32 per_group = Layout::padded / chunk, per_pixel = Layout::groups * per_group;
    constexpr u32 chunks = Layout::depth * Layout::height * Layout::width * per_pixel;
    constexpr bool is_copy = !is_amd && is_same<Element, T> && alignment * sizeof(T) == 16;
    // Through registers, several loads are in flight at once.
    constexpr int together = is_copy ? 1 : min(ceil_div(chunks, threads), 6u);

    const Matrix<const Element, alignment, true, true> matrix{source.data, source.offset,
                                                              source.row_stride};
    CK_NO_UNROLL
    for (u32 first = thread_index(); first < chunks; first += together * threads) {
      Vec<Element, chunk> values[together];
      u32 places[together];
      CK_UNROLL
      for (int j = 0; j < together; ++j) {
        const u32 i = min(first + j * threads, chunks - 1), group = i % per_pixel / per_group;
        const int within = i % per_group * chunk;
        const Point p = Point::at(i / per_pixel, Layout::height, Layout::width);
        const i64 index =
            matrix.index(box.row(p.z, p.y, p.x), channel + group * Layout::channels + within);
        const bool exists = box.contains(p.z, p.y, p.x);
        places[j] = offset(p, group * Layout::padded + within);
        if constexpr (is_copy) {
          copy_async(element(places[j]), matrix.address(exists ? index : 0), exists);
        } else {
          values[j] = matrix.template read<chunk>(index, exists ? Layout::channels - within : 0);
        }
      }
      CK_UNROLL
      for (int j = 0; j < together; ++j) {
        if (is_copy || first + j * threads >= chunks) continue;
        store_vec(element(places[j]), convert<T>(values[j]));
      }
    }
  }

 private:
  CK_DEVICE T* element(u32 offset) { return reinterpret_cast<T*>(bytes_ + offset); }

  u8 bytes_[zeros + Layout::pitch * sizeof(T)];
};

CK_DEVICE void await_patches() {
  close_copy_group();
  await_copy_groups<0>();
  sync_block();
}

// What a block computes: the tiles from `part` on, `problem.parts` apart, for one slab of the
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
