// Brings tiles of two matrices through shared memory, the next while the waves work on the present
// one. They are k and v for a block that owns queries, and q and d_out for one that owns keys.

#pragma once

#include "arch/matrix_unit.h"
#include "kernels/gemm/matrix.h"
#include "kernels/gemm/tiled/shared_tile.h"

namespace ck {

// Heads are filled up with zeros to whole steps of every matrix unit.
constexpr int padded_width(int width) { return ceil_div(width, 32) * 32; }

// The matrix that starts with line `line` of `matrix`.
template <class Matrix>
CK_DEVICE Matrix from_line(const Matrix& matrix, int line) {
  return matrix.moved(matrix.index(line, 0));
}

// Copies `Problem::tile_lines` lines of a matrix, each `width` long. Lines past its end are zeros.
template <class Problem, class Matrix, int width>
class LineLoader {
  using T = typename Problem::Element;
  static constexpr int lines = Problem::tile_lines, padded = padded_width(width);

  // The swizzle takes lines of 64 bytes, or of any multiple of 128. Threads cover that much of
  // `down` lines at once.
  static constexpr int chunk = 16 / sizeof(T), across = min(padded / chunk, 8);
  static constexpr int down = Problem::threads / across, strip_width = across * chunk;
  static constexpr int strips = ceil_div(padded, strip_width), passes = ceil_div(lines, down);
  static constexpr bool is_async = !is_amd && Problem::stages > 1 && Matrix::alignment == chunk;

 public:
  using Tile = SharedTile<T, lines, strips * strip_width, TileLayout::k_major>;

  // Starts reading at line `first`, of `end`.
  CK_DEVICE void fetch(Tile& tile, const Matrix& whole, int first, int end) {
    const Matrix matrix = from_line(whole, first);
    present_ = end - first;
    for_each_chunk([&](int pass, int strip, Place step) {
      // Every address lies inside the matrix, so no load needs a branch.
      const int line = own().line + step.line, column = own().k + step.k;
      const u32 index =
          min(line, present_ - 1) * u32(matrix.row_stride) + (has_column(step) ? column : 0);
      if constexpr (is_async) {
        copy_async(tile.at(own(), step), matrix.address(index), exists(step));
      } else {
        const int count = Matrix::alignment == chunk ? chunk : width - column;
        held_[pass][strip] = matrix.template read<chunk>(index, count);
      }
    });
  }

  CK_DEVICE void commit(Tile& tile) const {
    if constexpr (!is_async) {
      for_each_chunk([&](int pass, int strip, Place step) {
        const auto values = Problem::Unit::round(held_[pass][strip]);
        store_vec(tile.at(own(), step), exists(step) ? values : Vec<T, chunk>{});
      });
    }
  }

 private:
  static CK_DEVICE Place own() {
    const u32 thread = thread_index();
    return {int(thread / across), int(thread % across * chunk)};
  }

  static CK_DEVICE bool has_column(Place step) {
    return step.k + strip_width <= width || own().k + step.k < width;
  }

  CK_DEVICE bool exists(Place step) const {
    return has_column(step) && own().line + step.line < present_;
  }

  template <class Body>
  static CK_DEVICE void for_each_chunk(const Body& body) {
    if (lines < down && own().line >= lines) return;
    CK_UNROLL
    for (int i = 0; i < passes * strips; ++i) {
      body(i / strips, i % strips, Place{i / strips * down, i % strips * strip_width});
    }
  }

  int present_;
  Vec<T, chunk> held_[passes][strips];
};

// The matrices that a step reads, and where its lines start.
template <class First, class Second>
struct Lines {
  First first;    // `head_dim` wide
  Second second;  // `value_dim` wide
  int start, end;
  bool is_partial;
};

// A side loader brings further data with each step's two tiles. This one brings none.
struct NoSideLoader {
  struct Tile {};
  CK_DEVICE void fetch(int, int) {}
  CK_DEVICE void commit(Tile&) const {}
};

template <class Problem, class First, class Second, class SideLoader = NoSideLoader>
class Stream {
  using FirstLoader = LineLoader<Problem, First, Problem::head_dim>;
  using SecondLoader = LineLoader<Problem, Second, Problem::value_dim>;
  static constexpr int stages = Problem::stages;

 public:
  using Step = Lines<First, Second>;

  struct Stage : SideLoader::Tile {
    typename FirstLoader::Tile first;
    typename SecondLoader::Tile second;
  };

  // Calls `body(i, start, is_partial, stage)` for each of `count` steps, which `step_at(i)` gives.
  // The whole block must call it, with one count.
  template <class StepAt, class Body>
  static CK_DEVICE void run(int count, const StepAt& step_at, const Body& body,
                            SideLoader side = {}) {
    if (count <= 0) return;
    auto& ring = shared<Stage[stages]>();
    static_assert(sizeof ring == Problem::shared_bytes);
    FirstLoader first;
    SecondLoader second;
    int next_start;
    bool is_next_partial;
    const auto fetch = [&](int i) {
      const Step step = step_at(i);
      first.fetch(ring[i % stages].first, step.first, step.start, step.end);
      second.fetch(ring[i % stages].second, step.second, step.start, step.end);
      side.fetch(step.start, step.end);
      close_copy_group();
      next_start = step.start;
      is_next_partial = step.is_partial;
    };

    fetch(0);
    CK_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      Stage& stage = ring[u32(i) % stages];
      first.commit(stage.first);
      second.commit(stage.second);
      side.commit(stage);
      await_copy_groups<0>();
      sync_block();
      const int start = next_start;
      const bool is_partial = is_next_partial;
      if (i + 1 < count) fetch(i + 1);
      body(i, start, is_partial, stage);
      if (stages == 1 || i + 1 == count) sync_block();
    }
  }
};

}  // namespace ck
