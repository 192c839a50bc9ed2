// The tiles of the scores that a block must visit, in rising order. It skips those in which no key
// is visible. With a mask they come from the lists of `_plan/attention/tile_lists.py`, which an
// earlier launch has written; otherwise they follow from the lengths.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/matrix.h"

namespace ck {

struct ScoreTile {
  int index;        // along the axis that the block walks
  bool is_partial;  // whether it needs `Scores::hide`
};

// A list holds its length, and then each tile in one word.
CK_DEVICE i32 packed(ScoreTile tile) { return 2 * tile.index + tile.is_partial; }
CK_DEVICE ScoreTile unpacked(i32 word) { return {word >> 1, bool(word & 1)}; }

// The key tiles that queries [tile_m * owner, tile_m * (owner + 1)) see. There may be none. Rows
// past the last query do not make a tile partial, and their scores may be anything.
template <class Problem, int tile_m, int tile_n>
class KeyTiles {
 public:
  CK_DEVICE KeyTiles(const Problem& problem, i64 batch, int owner) {
    if constexpr (Problem::has_mask) {
      const auto lists = problem.key_lists(batch);
      list_ = lists.address(lists.index(owner, 0));
      count_ = load(list_);
    } else {
      const int m = problem.m, n = problem.n, first = owner * tile_m;
      count_ = ceil_div(Problem::is_causal ? min(n, min(m, first + tile_m)) : n, tile_n);
      whole_ = (Problem::is_causal ? min(n, first + 1) : n) / tile_n;
    }
  }

  CK_DEVICE int count() const { return count_; }

  CK_DEVICE ScoreTile operator[](int i) const {
    if constexpr (Problem::has_mask) return unpacked(load(list_ + 1 + i));
    return {i, i >= whole_};
  }

 private:
  const i32* list_ = nullptr;
  int count_, whole_ = 0;
};

// The query tiles that see keys [tile_n * owner, tile_n * (owner + 1)). There may be none. A tile
// that crosses either edge is partial.
template <class Problem, int tile_m, int tile_n>
class QueryTiles {
 public:
  CK_DEVICE QueryTiles(const Problem& problem, i64 batch, int owner) {
    if constexpr (Problem::has_mask) {
      const auto lists = problem.query_lists(batch);
      list_ = lists.address(lists.index(owner, 0));
      count_ = load(list_);
    } else {
      const int m = problem.m, n = problem.n, first = owner * tile_n, last = first + tile_n - 1;
      first_ = Problem::is_causal ? first / tile_m : 0;
      count_ = Problem::is_causal && first >= m ? 0 : ceil_div(m, tile_m) - first_;
      first_whole_ = Problem::is_causal ? ceil_div(last, tile_m) : 0;
      end_whole_ = last < n ? m / tile_m : 0;
    }
  }

  CK_DEVICE int count() const { return count_; }

  CK_DEVICE ScoreTile operator[](int i) const {
    if constexpr (Problem::has_mask) return unpacked(load(list_ + 1 + i));
    const int index = first_ + i;
    return {index, index < first_whole_ || index >= end_whole_};
  }

 private:
  const i32* list_ = nullptr;
  int count_, first_ = 0, first_whole_ = 0, end_whole_ = 0;
};

}  // namespace ck
