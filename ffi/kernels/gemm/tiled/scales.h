// The two ways in which the portable GEMM applies scales: to sums, by way of shared memory, and
// with zero points to the values of `b`, before those are stored there.

#pragma once

#include "kernels/gemm/scaling.h"
#include "kernels/gemm/tiled/loaders.h"

namespace ck {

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

template <class Tile, class Map, int line_block, int block, int threads>
class ScaleLoader {
  static constexpr int tasks = ceil_div(Tile::size, threads);

 public:
  static constexpr bool is_async = false;

  CK_DEVICE ScaleLoader(const Map& map, const Panel& panel) : map_(map), panel_(panel) {}

  template <bool masked>
  CK_DEVICE void fetch(Tile&, Source source) {
    CK_UNROLL
    for (int task = 0; task < tasks; ++task) {
      const u32 position = (thread_index() + task * threads) % u32{Tile::size};
      const i64 line = min(panel_.first_line + position % Tile::lines, panel_.line_end - 1);
      const u64 k = source.k + position / Tile::lines * Tile::span;
      const bool exists = !masked || i64(k) < panel_.k.end;
      held_[task] = map_.template read<1>(EqualBlocks<line_block>{}(line), k / block, exists);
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
  const Map map_;
  const Panel panel_;
  Vec<typename Map::Element, 1> held_[tasks];
};

// What a `RegisterLoader` of `b` holds beside each task's values, to dequantize them on their way.
template <class Problem, class Walk, int lines, int run, int stack>
class TileDequantizer {
  using Stored = typename Factors<Problem>::B::Element;
  static constexpr bool k_major = Factors<Problem>::B::k_major;
  using Patch = typename Scaling<Problem>::template Patch<k_major ? 1 : run, k_major ? run : stack>;

  // Runs along k start at the same k in all of a thread's tasks.
  static constexpr bool is_shared = k_major && Scaling<Problem>::LineBlocks::spans(lines);
  static constexpr int patches = is_shared ? 1 : Walk::tasks;

 public:
  CK_DEVICE TileDequantizer(const Panel& panel, const Factors<Problem>& maps, int which)
      : scaling_(maps, which), panel_(panel) {}

  template <bool masked>
  CK_DEVICE void fetch(i64 k) {
    const int present = count_before<lines>(panel_.first_line, panel_.line_end);
    const int depth = count_before<Problem::tile_k>(k, panel_.k.end);
    CK_UNROLL
    for (int task = 0; task < patches; ++task) {
      const int line = is_shared ? 0 : Walk::own().line + Walk::step(task).line;
      const int own_k = Walk::own().k + Walk::step(task).k;
      patches_[task].read(scaling_, panel_.first_line + line, present - line, k + own_k,
                          masked ? depth - own_k : Problem::tile_k);
    }
  }

  template <class T>
  CK_DEVICE Vec<T, run> convert(const Run<Stored, run>& stored, int task, int level) const {
    const Patch& patch = patches_[task % patches];
    const auto cell = [&](int i) { return k_major ? Cell{0, i} : Cell{i, level}; };
    if constexpr (Patch::template works_in_pairs<T>) {
      constexpr int per_word = 32 / bits_of<Stored>;
      const auto words = bit_cast<Vec<u32, run / per_word>>(stored);
      Vec<u32, run / 2> pairs;
      static_for<run / 2>([&](int half) {
        const int i = 2 * half, place = i % per_word;
        const u32 word = words[i / per_word];
        pairs[half] = patch.template dequantized_pair<T>({word, place, word, place + 1}, cell(i),
                                                         cell(i + 1));
      });
      return bit_cast<Vec<T, run>>(pairs);
    } else {
      auto values = convert_run<typename Problem::Accumulator, run>(stored);
      static_for<run>([&](int i) { values[i] = patch.dequantized(values[i], cell(i)); });
      return round_dequantized<Problem, T>(values);
    }
  }

 private:
  const Scaling<Problem> scaling_;
  const Panel panel_;
  Patch patches_[patches];
};

}  // namespace ck
