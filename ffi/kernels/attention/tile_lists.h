// Makes the lists that tiles.h reads: one launch evaluates the mask on every tile, and the next
// packs the tiles with something to see. An owner is a tile of queries whose key tiles are listed,
// or the reverse.

#pragma once

#include "kernels/attention/scores.h"
#include "kernels/attention/tiles.h"

namespace ck {

constexpr u32 has_visible = 1, has_hidden = 2;

template <class Problem>
CK_DEVICE void classify_tile(const Problem& problem) {
  constexpr int tile_m = Problem::tile_m, tile_n = Problem::tile_n;
  constexpr int run = 4, waves = Problem::threads / wave_size;
  static_assert(tile_n % run == 0);
  const u32 block = block_index(), most = problem.most, owners = problem.owners;
  const int place = block % most, owner = block / most % owners, batch = block / most / owners;
  const int first_row = (Problem::lists_keys ? owner : place) * tile_m;
  const int first_column = (Problem::lists_keys ? place : owner) * tile_n;
  const int rows = Problem::lists_keys ? min(tile_m, int(problem.m) - first_row) : tile_m;

  // A thread keeps its columns, so that what the mask reads for them is loaded once.
  constexpr int across = tile_n / run, down = Problem::threads / across;
  const int column = first_column + thread_index() % across * run;
  const bool is_idle = thread_index() >= down * across;
  u32 kind = 0;
  if (!is_idle && !(Problem::is_causal && first_column >= first_row + rows)) {
    const Visibility<Problem> visibility(problem, batch);
    for (int row = thread_index() / across; row < rows; row += down) {
      visibility.template for_run<run>(first_row + row, column, [&](int, bool sees) {
        kind |= sees ? has_visible : has_hidden;
      });
    }
  }

  for (int step = 1; step < wave_size; step *= 2) kind |= shuffle_xor(kind, step);
  auto& of_waves = shared<Vec<u32, waves>>();
  if (lane_index() == 0) store(&of_waves[thread_index() / wave_size], kind);
  sync_block();
  if (thread_index() == 0) {
    for (int wave = 1; wave < waves; ++wave) kind |= load(&of_waves[wave]);
    const auto kinds = problem.kinds(batch);
    store(kinds.address(kinds.index(owner, place)), kind);
  }
}

// One wave to an owner.
template <class Problem>
CK_DEVICE void list_tiles(const Problem& problem) {
  const int owner = block_index() % problem.owners, batch = block_index() / problem.owners;
  const auto kinds = problem.kinds(batch);
  const auto lists = problem.lists(batch);
  i32* const list = lists.address(lists.index(owner, 0));
  int count = 0;
  for (int first = 0; first < problem.most; first += wave_size) {
    const int place = first + lane_index();
    const u32 kind = place < problem.most ? load(kinds.address(kinds.index(owner, place))) : 0;
    int through_own = kind & has_visible;
    for (int step = 1; step < wave_size; step *= 2) {
      const int earlier = shuffle(through_own, max(lane_index() - step, 0));
      if (lane_index() >= step) through_own += earlier;
    }
    if (kind & has_visible) {
      store(list + count + through_own, packed({place, bool(kind & has_hidden)}));
    }
    count += shuffle(through_own, wave_size - 1);
  }
  if (lane_index() == 0) store(list, count);
}

}  // namespace ck
