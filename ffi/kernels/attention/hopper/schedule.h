// Which block takes which resident tile, and which tiles of the other side it visits.

#pragma once

#include "kernels/attention/tiles.h"

namespace ck::hopper::attention {

// A resident tile: number `tile` along the tokens, of the heads from `head` on.
struct alignas(16) Work {
  int batch, head, tile;
  int split;  // which part of its steps, where blocks share them
  int first_step, steps;
};

// A streamed tile.
struct Step {
  int token, head;
  bool is_partial;  // some of its scores are hidden
};

// The index by which `Scores` and the lists of tiles know a head of Q.
template <class Problem>
CK_DEVICE u32 flat_head(int batch, int head) {
  return batch * Problem::heads + head;
}

// Which matrix of the results a piece of work fills. A forward's splits follow the batch, as
// `merge.h` reads them, and a backward's lead, as all partial sums do.
template <class Problem>
CK_DEVICE int result_part(const Problem& problem, const Work& work) {
  if constexpr (Problem::is_backward) return work.split * int(problem.batches) + work.batch;
  return work.batch * Problem::splits + work.split;
}

// The streamed tiles that a resident tile meets in one head of Q.
template <class Problem>
CK_DEVICE auto visits(const Problem& problem, const Work& work, int head) {
  using Tiles = Conditional<Problem::streams_queries,
                            QueryTiles<Problem, Problem::step_rows, Problem::tile_tokens>,
                            KeyTiles<Problem, Problem::tile_tokens, Problem::step_rows>>;
  return Tiles(problem, flat_head<Problem>(work.batch, head), work.tile);
}

template <class Problem>
struct Schedule {
  const Problem& problem;

  CK_DEVICE u32 first() const { return block_index() * (Problem::owns_heads ? Problem::tiles : 1); }

  // Where pieces of work differ in length, a block takes the next one that no other has taken.
  CK_DEVICE u32 after(u32 number) const {
    if constexpr (Problem::owns_heads) {
      return ++number % Problem::tiles ? number : number + (block_count() - 1) * Problem::tiles;
    } else if constexpr (Problem::is_dynamic) {
      return block_count() + atomic_add(problem.counters + Problem::streams_queries, 1);
    } else {
      return block_count() + number;
    }
  }

  // A sequence is the tiles of one head and split. A section is as many sequences as L2 holds, and
  // its tiles come in the order of their causal length, longest first. The incomplete section
  // leads, so that the short tiles of a whole one fill the gaps at the end.
  CK_DEVICE Work operator[](u32 number) const {
    constexpr u32 tiles = Problem::tiles, section = Problem::section;
    const u32 leading = u32(problem.sequences) % section;
    u32 rank, sequence;
    if (number < leading * tiles) {
      rank = number / leading;
      sequence = number % leading;
    } else {
      const u32 later = number - leading * tiles;
      rank = later / section % tiles;
      sequence = leading + later / section / tiles * section + later % section;
    }

    constexpr u32 head_tiles = Problem::resident_heads / Problem::packed_heads;
    Work work{};
    work.tile = Problem::streams_queries ? rank : tiles - 1 - rank;
    work.head = sequence % head_tiles * Problem::packed_heads;
    work.split = sequence / head_tiles % Problem::splits;
    work.batch = sequence / head_tiles / Problem::splits;
    constexpr int members = Problem::streams_queries ? Problem::group : 1;
    int count = 0;
    CK_NO_UNROLL
    for (int i = 0; i < members; ++i) {
      count += visits(problem, work, work.head * members + i).count();
    }
    const int share = ceil_div(u32(count), Problem::splits);
    work.first_step = work.split * share;
    work.steps = max(min(share, count - work.first_step), 0);
    return work;
  }
};

// The steps of a piece of work, in order. A tile of keys meets each head of its group in turn.
template <class Problem>
class Walk {
 public:
  CK_DEVICE Walk(const Problem& problem, const Work& work)
      : problem_(problem),
        work_(work),
        head_(Problem::streams_queries ? work.head * Problem::group : work.head),
        position_(work.first_step),
        tiles_(visits(problem, work, head_)) {}

  CK_DEVICE Step next() {
    if constexpr (Problem::streams_queries && Problem::group > 1) {
      while (position_ >= tiles_.count()) {
        position_ -= tiles_.count();
        tiles_ = visits(problem_, work_, ++head_);
      }
    }
    const ScoreTile tile = tiles_[position_++];
    const int head = Problem::streams_queries ? head_ : u32(head_) / Problem::group;
    return {tile.index * Problem::step_rows, head, tile.is_partial};
  }

 private:
  const Problem& problem_;
  const Work& work_;
  int head_, position_;  // of Q, and among its visits
  decltype(visits(problem_, work_, 0)) tiles_;
};

}  // namespace ck::hopper::attention
