// The ways from global to shared memory. A loader serves one matrix: `fetch` starts reading the
// tile at some k, and `commit`, a step later, makes sure of this thread's part of it.
//
// Lines beyond the matrix repeat lines within it, since their products are never stored. So only
// the tile at the end of K needs masks.

#pragma once

#include "arch/matrix_unit.h"
#include "kernels/gemm/matrix.h"
#include "kernels/gemm/tiled/shared_tile.h"

namespace ck {

// The lines of a matrix that one block multiplies.
struct Panel {
  i64 first_line;
  i64 lines;  // of the whole matrix
  i64 k;
};

// Deals a tile out to the threads in *tasks*: `stack` runs of `run` values, one below the other as
// the matrix is stored. Neighbouring threads take neighbouring runs.
template <class Source, bool k_major, int lines, int depth, int threads, int run, int stack>
class TileWalk {
  static constexpr int runs_per_row = (k_major ? depth : lines) / run;
  static constexpr int total = lines * depth / (run * stack);

 public:
  static constexpr int tasks = ceil_div(total, threads);

  CK_DEVICE TileWalk(const Source& source, const Panel& panel) : source(source), end_(panel.k) {
    CK_UNROLL
    for (int task = 0; task < tasks; ++task) {
      const i64 wanted = panel.first_line + line(task);
      const i64 taken = wanted < panel.lines ? wanted : panel.first_line;
      origins_[task] = k_major ? source.index(taken, k(task)) : source.index(k(task), taken);
      // Unless runs divide the rows, one may hang over the last line.
      widths_[task] =
          k_major || Source::alignment >= run ? run : count_before<run>(taken, panel.lines);
    }
  }

  static CK_DEVICE bool has(int task) { return total % threads == 0 || position(task) < total; }
  static CK_DEVICE int line(int task) { return k_major ? row(task) : column(task); }
  static CK_DEVICE int k(int task) { return k_major ? column(task) : row(task); }

  // Where run `level` of a task lies, in the tile at `tile_k`.
  CK_DEVICE i64 index(int task, int level, i64 tile_k) const {
    return origins_[task] + (k_major ? tile_k : (tile_k + level) * source.row_stride);
  }

  // How many of that run's values exist.
  template <bool masked>
  CK_DEVICE int count(int task, int level, i64 tile_k) const {
    if constexpr (!masked) return widths_[task];
    const int left = count_before<depth>(tile_k, end_) - k(task) - level;
    return k_major ? left : left > 0 ? widths_[task] : 0;
  }

  const Source source;

 private:
  static CK_DEVICE u32 position(int task) { return thread_index() % u32{threads} + task * threads; }
  static CK_DEVICE int row(int task) { return position(task) / runs_per_row * stack; }
  static CK_DEVICE int column(int task) { return position(task) % runs_per_row * run; }

  const i64 end_;
  i64 origins_[tasks];
  int widths_[tasks];
};

// Holds the next tile in registers while the present one is multiplied. On the way it converts to
// T, and transposes a matrix whose lines are not contiguous.
template <class T, class Source, bool k_major, int lines, int depth, int threads>
class RegisterLoader {
  static constexpr int chunk = 16 / sizeof(T);
  static constexpr int run = k_major ? chunk : min(chunk, lines);
  static constexpr int stack = k_major ? 1 : min(max(lines * depth / (run * threads), 1), chunk);
  using Walk = TileWalk<Source, k_major, lines, depth, threads, run, stack>;

 public:
  using Tile = SharedTile<T, lines, depth, k_major ? TileLayout::k_major : TileLayout::transposed>;
  static constexpr bool is_async = false;

  CK_DEVICE RegisterLoader(const Source& source, const Panel& panel) : walk_(source, panel) {}

  template <bool masked>
  CK_DEVICE void fetch(Tile&, i64 k) {
    CK_UNROLL
    for (int task = 0; task < Walk::tasks; ++task) {
      if (!Walk::has(task)) continue;
      CK_UNROLL
      for (int level = 0; level < stack; ++level) {
        held_[task][level] = walk_.source.template read<run>(
            walk_.index(task, level, k), walk_.template count<masked>(task, level, k));
      }
    }
  }

  CK_DEVICE void commit(Tile& tile) const {
    CK_UNROLL
    for (int task = 0; task < Walk::tasks; ++task) {
      if (!Walk::has(task)) continue;
      Vec<Vec<T, run>, stack> runs;
      CK_UNROLL
      for (int level = 0; level < stack; ++level)
        runs[level] = convert_run<T, run>(held_[task][level]);
      if constexpr (k_major) {
        store_vec(tile.at(Walk::line(task), Walk::k(task)), runs[0]);
      } else {
        CK_UNROLL
        for (int i = 0; i < run; ++i) {
          store_vec(tile.at(Walk::line(task) + i, Walk::k(task)), column_of(runs, i));
        }
      }
    }
  }

 private:
  static CK_DEVICE Vec<T, stack> column_of(const Vec<Vec<T, run>, stack>& runs, int i) {
    Vec<T, stack> column;
    CK_UNROLL
    for (int level = 0; level < stack; ++level) column[level] = runs[level][i];
    return column;
  }

  const Walk walk_;
  Run<typename Source::Element, run> held_[Walk::tasks][stack];
};

// Copies aligned tiles as they are, past the registers, and may so run several steps ahead.
template <class T, class Source, bool k_major, int lines, int depth, int threads>
class AsyncLoader {
  using Walk = TileWalk<Source, k_major, lines, depth, threads, 16 / sizeof(T), 1>;

 public:
  using Tile = SharedTile<T, lines, depth, k_major ? TileLayout::k_major : TileLayout::line_major>;
  static constexpr bool is_async = true;

  CK_DEVICE AsyncLoader(const Source& source, const Panel& panel) : walk_(source, panel) {}

  template <bool masked>
  CK_DEVICE void fetch(Tile& tile, i64 k) const {
    CK_UNROLL
    for (int task = 0; task < Walk::tasks; ++task) {
      if (!Walk::has(task)) continue;
      copy_async(tile.at(Walk::line(task), Walk::k(task)),
                 walk_.source.address(walk_.index(task, 0, k)),
                 walk_.template count<masked>(task, 0, k) > 0);
    }
  }

  CK_DEVICE void commit(Tile&) const {}

 private:
  const Walk walk_;
};

// The scales of a tile's lines: one for each `span` of its depth, which never straddles two blocks.
template <class T, int tile_lines, int depth, int tile_span>
struct alignas(16) ScaleTile {
  using Element = T;
  static constexpr int lines = tile_lines;
  static constexpr int span = tile_span;
  static constexpr int size = depth / span * lines;

  T scales[size];

  CK_DEVICE T read(int line, int k) const { return load(scales + k / span * lines + line); }
};

template <class Tile, class Source, bool k_major, int block, int threads>
class ScaleLoader {
  static constexpr int tasks = ceil_div(Tile::size, threads);

 public:
  static constexpr bool is_async = false;

  CK_DEVICE ScaleLoader(const Source& source, const Panel& panel)
      : source_(source), panel_(panel) {}

  template <bool masked>
  CK_DEVICE void fetch(Tile&, i64 tile_k) {
    CK_UNROLL
    for (int task = 0; task < tasks; ++task) {
      const u32 position = (thread_index() + task * threads) % u32{Tile::size};
      const i64 line = min(panel_.first_line + position % Tile::lines, panel_.lines - 1);
      const u64 k = tile_k + position / Tile::lines * Tile::span;
      const i64 index = k_major ? source_.index(line, k / block) : source_.index(k / block, line);
      held_[task] = source_.template read<1>(index, !masked || i64(k) < panel_.k);
    }
  }

  CK_DEVICE void commit(Tile& tile) const {
    CK_UNROLL
    for (int task = 0; task < tasks; ++task) {
      const int position = thread_index() + task * threads;
      if (position >= Tile::size) continue;
      store(tile.scales + position, convert<typename Tile::Element>(held_[task][0]));
    }
  }

 private:
  const Source source_;
  const Panel panel_;
  Vec<typename Source::Element, 1> held_[tasks];
};

}  // namespace ck
