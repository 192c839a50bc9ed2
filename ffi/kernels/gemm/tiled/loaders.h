// The ways from global to shared memory. A loader follows the index map of one factor: `fetch`
// starts reading the tile at some k, and `commit`, a step later, makes sure of this thread's part
// of it. For a loop that puts them between its products, `move<n>(next, freed, source)` is the n-th
// of `moves` short pieces of a commit to the stage `next` and a fetch for the stage `freed`.

#pragma once

#include "arch/matrix_unit.h"
#include "arch/packed.h"
#include "kernels/gemm/tiled/shared_tile.h"
#include "kernels/gemm/tiled/tile_walk.h"

namespace ck {

// The conversion of values that need nothing but a cast. `scales.h` has the other.
template <class Problem, class Walk, int lines, int run, int stack>
struct TileCast {
  template <class... Arguments>
  CK_DEVICE explicit TileCast(const Arguments&...) {}

  template <bool masked>
  CK_DEVICE void fetch(i64) {}

  template <class T, class Stored>
  CK_DEVICE Vec<T, run> convert(const Stored& stored, int, int) const {
    return convert_run<T, run>(stored);
  }
};

// Holds the next tile in registers while the present one is multiplied. On the way it converts to
// T, and transposes a factor whose lines are not contiguous.
template <class Problem, class T, class Map, int lines,
          template <class, class, int, int, int> class Conversion = TileCast>
class RegisterLoader {
  static constexpr bool k_major = Map::k_major;
  static constexpr int depth = Problem::tile_k;
  static constexpr int room = padded_lines<Map>(lines);
  static constexpr int chunk = 16 / sizeof(T);
  static constexpr int run = k_major ? chunk : min(chunk, room);
  static constexpr int runs_each = max(room * depth / (run * Problem::threads), 1);
  static constexpr int stack = k_major ? 1 : min(runs_each, chunk);
  using Walk = TileWalk<Problem, Map, lines, run, stack>;

  // Held as one vector. Given separate values, AMD's compiler may wait for a load to arrange them.
  using Loaded = Run<typename Map::Element, run>;
  using Held = Conditional<Walk::uses_buffer_loads, native::Piece<sizeof(Loaded)>, Loaded>;

  // A task is stored in a piece for each of its lines.
  using Runs = Vec<Vec<T, run>, stack>;
  using Piece = Vec<T, k_major ? run : stack>;
  static constexpr int pieces = k_major ? 1 : run;
  static constexpr bool may_convert = !is_same<T, typename Map::Element> || is_same<T, f32>;
  static constexpr int conversions = may_convert && !k_major ? stack : 0;
  static constexpr int task_moves = conversions + 2 * pieces + stack;

 public:
  using Tile = SharedTile<T, room, depth, k_major ? TileLayout::k_major : TileLayout::transposed>;
  static constexpr bool is_async = false;
  static constexpr int moves = Walk::tasks * task_moves;
  static constexpr int direct_loads = 0;

  template <class... Arguments>
  CK_DEVICE RegisterLoader(const Map& map, const Panel& panel, const Arguments&... of_conversion)
      : walk_(map, panel), conversion_(panel, of_conversion...) {}

  template <bool masked>
  CK_DEVICE void fetch(Tile&, Source source) {
    if (Walk::is_idle()) return;
    CK_UNROLL
    for (int level = 0; level < stack; ++level) {
      const Map map = walk_.tile(source.k, level);
      CK_UNROLL
      for (int task = 0; task < Walk::tasks; ++task) request<masked>(map, source, task, level);
    }
    conversion_.template fetch<masked>(source.k);
  }

  CK_DEVICE void commit(Tile& tile) const {
    if (Walk::is_idle()) return;
    CK_UNROLL
    for (int task = 0; task < Walk::tasks; ++task) {
      const Runs runs = converted(task);
      CK_UNROLL
      for (int i = 0; i < pieces; ++i) store_vec(home(tile, task, i), piece_of(runs, i));
    }
  }

  // A task's runs are converted, its pieces formed and stored, and its registers filled again.
  template <int n>
  CK_DEVICE void move(Tile& next, Tile&, Source source) {
    constexpr int task = n / task_moves, part = n % task_moves - conversions;
    if constexpr (part < 0) {
      converted_[part + conversions] = converted(task, part + conversions);
    } else if constexpr (part >= 2 * pieces) {
      constexpr int level = part - 2 * pieces;
      request<false>(walk_.tile(source.k, level), source, task, level);
    } else if constexpr (part % 2 == 0) {
      if constexpr (part == 0 && conversions == 0) converted_ = converted(task);
      formed_ = piece_of(converted_, part / 2);
    } else {
      store_vec(home(next, task, part / 2), formed_);
    }
  }

 private:
  template <bool masked>
  CK_DEVICE void request(const Map& map, Source source, int task, int level) {
    const int count = walk_.template count<masked>(source.k, level, task);
    held_[task][level] = bit_cast<Held>(
        map.template read_at<run>(walk_.position(task, level), count, source.is_void));
    walk_.advance(source.k, task, level);
  }

  CK_DEVICE Vec<T, run> converted(int task, int level) const {
    const Loaded stored = bit_cast<Loaded>(held_[task][level]);
    return Problem::Unit::round(conversion_.template convert<T>(stored, task, level));
  }

  CK_DEVICE Runs converted(int task) const {
    Runs runs;
    CK_UNROLL
    for (int level = 0; level < stack; ++level) runs[level] = converted(task, level);
    return runs;
  }

  static CK_DEVICE T* home(Tile& tile, int task, int piece) {
    const Place step = Walk::step(task);
    return tile.at(Walk::own(), {step.line + piece, step.k});
  }

  static CK_DEVICE Piece piece_of(const Runs& runs, int i) {
    if constexpr (k_major) {
      return runs[0];
    } else if constexpr (is_amd && is_packed<T, run> && is_packed<T, stack>) {
      // AMD's compiler finds the byte permutations only for some of the words.
      Piece column;
      CK_UNROLL
      for (int word = 0; word < int(sizeof column / 4); ++word) {
        column.words[word] = column_word(runs, i, word * 4 / sizeof(T));
      }
      return column;
    } else {
      Piece column;
      CK_UNROLL
      for (int level = 0; level < stack; ++level) column[level] = runs[level][i];
      return column;
    }
  }

  // Value `i` of the runs from `level` on, as many as fill a word.
  static CK_DEVICE u32 column_word(const Runs& runs, int i, int level) {
    const auto word = [&](int below) { return runs[level + below].words[i * sizeof(T) / 4]; };
    if constexpr (sizeof(T) == 2) {
      return pair_up<16>(word(0), i % 2, word(1), i % 2);
    } else {
      // Two neighbouring values of `i` share these.
      const u32 zip = i % 4 < 2 ? 0x5140 : 0x7362;
      const u32 low = permute_bytes(word(0), word(1), zip);
      return pair_up<16>(low, i % 2, permute_bytes(word(2), word(3), zip), i % 2);
    }
  }

  Walk walk_;
  Conversion<Problem, Walk, lines, run, stack> conversion_;
  Held held_[Walk::tasks][stack];
  Runs converted_;
  Piece formed_;
};

// An aligned tile as it is stored, for the loaders that pass no register. The units of their chips
// need no `round`.
template <class Problem, class T, class Map, int lines>
using CopiedTile = SharedTile<T, padded_lines<Map>(lines), Problem::tile_k,
                              Map::k_major ? TileLayout::k_major : TileLayout::line_major>;

// NVIDIA's `cp.async`, which may run several steps ahead.
template <class Problem, class T, class Map, int lines>
class AsyncLoader {
  using Walk = TileWalk<Problem, Map, lines, 16 / sizeof(T), 1>;

 public:
  using Tile = CopiedTile<Problem, T, Map, lines>;
  static constexpr bool is_async = true;

  CK_DEVICE AsyncLoader(const Map& map, const Panel& panel) : walk_(map, panel) {}

  template <bool masked>
  CK_DEVICE void fetch(Tile& tile, Source source) {
    if (Walk::is_idle()) return;
    Map map = walk_.tile(source.k, 0);
    map.pin_origin();
    CK_UNROLL
    for (int task = 0; task < Walk::tasks; ++task) {
      const bool exists = walk_.template count<masked>(source.k, 0, task) > 0;
      map.copy_at(walk_.position(task, 0), exists, tile.at(Walk::own(), Walk::step(task)));
      walk_.advance(source.k, task, 0);
    }
  }

  CK_DEVICE void commit(Tile&) const {}

 private:
  Walk walk_;
};

// CDNA 4's direct loads. They write the lanes' runs in order, so the swizzle picks what each reads.
template <class Problem, class T, class Map, int lines>
class DirectLoader {
 public:
  using Tile = CopiedTile<Problem, T, Map, lines>;

 private:
  using Walk = TileWalk<Problem, Map, lines, 16 / sizeof(T), 1, Tile>;
  static constexpr int task_bytes = 16 * Problem::threads;
  static_assert(Walk::tasks * task_bytes == sizeof(Tile));

 public:
  static constexpr int moves = Walk::tasks;
  static constexpr int direct_loads = Walk::tasks;  // of one fetch

  CK_DEVICE DirectLoader(const Map& map, const Panel& panel)
      : walk_(map, panel), wave_offset_(wave_uniform(16u * thread_index())) {}

  // Only the first tile is masked.
  template <bool masked>
  CK_DEVICE void fetch(Tile& tile, Source source) {
    CK_UNROLL
    for (int task = 0; task < Walk::tasks; ++task) request<masked>(tile, source, task);
  }

  CK_DEVICE void commit(Tile&) const {}

  template <int n>
  CK_DEVICE void move(Tile&, Tile& freed, Source source) {
    request<false>(freed, source, n);
  }

 private:
  template <bool masked>
  CK_DEVICE void request(Tile& tile, Source source, int task) {
    const Map map = walk_.tile(source.k, 0);
    const bool exists = walk_.template count<masked>(source.k, 0, task) > 0;
    u8* to = tile.bytes + task * task_bytes + wave_offset_;
    map.template load_direct_at<masked>(walk_.position(task, 0), exists, source.is_void, to);
    walk_.advance(source.k, task, 0);
  }

  Walk walk_;
  const u32 wave_offset_;
};

}  // namespace ck
