// Merges the threads' reducers: across a row, and down a column. Always in one fixed order.

#pragma once

#include "arch/device.h"
#if defined(CK_FAMILY_HOPPER)
#include "arch/hopper/all_gather.h"
#endif

namespace ck::rows {

// Afterwards each run of `lanes` lanes, a power of two, holds the merge of the run.
template <class Reducer>
CK_DEVICE void merge_lanes(Reducer& reducer, int lanes) {
  CK_UNROLL
  for (int mask = 1; mask < wave_size; mask *= 2) {
    if (mask < lanes) reducer.merge(shuffle_xor(reducer, mask));
  }
}

// Merges `count` reducers over each run of `threads` neighbouring threads: a power of two, or whole
// waves. `post` and `collect` are apart so that one barrier can serve several reductions.
//
// `Scratch` alternates between two halves, row by row. A wave can reach the same half again only
// through another row's barrier, which every reader of that half has to reach first.
template <class Reducer, int count, int block_threads, int id>
struct BlockMerge {
  struct Scratch {
    Reducer of_wave[2][count][block_threads / wave_size];
  };

  // Returns whether a block barrier must come before `collect`.
  static CK_DEVICE bool post(Reducer (&reducers)[count], int threads, int turn) {
    CK_UNROLL
    for (int i = 0; i < count; ++i) {
      merge_lanes(reducers[i], threads);
      if (threads > wave_size && lane_index() == 0) {
        store(&shared<Scratch>().of_wave[turn & 1][i][thread_index() / wave_size], reducers[i]);
      }
    }
    return threads > wave_size;
  }

  static CK_DEVICE void collect(Reducer (&reducers)[count], int threads, int turn) {
    if (threads <= wave_size) return;
    const int waves = threads / wave_size;
    const int first = thread_index() / threads * waves;
    CK_UNROLL
    for (int i = 0; i < count; ++i) {
      const Reducer* posted = &shared<Scratch>().of_wave[turn & 1][i][first];
      reducers[i] = load(posted);
      for (int wave = 1; wave < waves; ++wave) reducers[i].merge(load(posted + wave));
    }
  }
};

// The same for one reducer over all threads of a cluster of blocks, which share one row.
template <class Reducer, int blocks, int block_threads, int id>
struct ClusterMerge;

#if defined(CK_FAMILY_HOPPER)
template <class Reducer, int blocks, int block_threads, int id>
struct ClusterMerge {
  static constexpr int waves = block_threads / wave_size;
  using AllGather = hopper::AllGather<Reducer, blocks * waves, id>;

  static CK_DEVICE void open() { AllGather::open(); }

  static CK_DEVICE bool post(Reducer (&reducers)[1], int, int turn) {
    merge_lanes(reducers[0], wave_size);
    const int sender = block_index() % blocks * waves + thread_index() / wave_size;
    if (lane_index() < blocks) AllGather::send(reducers[0], lane_index(), sender, turn);
    return false;
  }

  static CK_DEVICE void collect(Reducer (&reducers)[1], int, int turn) {
    const Reducer* posted = AllGather::receive(turn);
    reducers[0] = {};
    for (int i = lane_index(); i < blocks * waves; i += wave_size) {
      reducers[0].merge(load(posted + i));
    }
    merge_lanes(reducers[0], wave_size);
  }
};
#endif

// Hands one total for each of a block's `rows` to all threads of a cluster of `blocks`. The lanes
// that hold a total all call `send`, and lane i sends it to block i.
template <class Reducer, int rows, int blocks, int id>
struct Totals;

template <class Reducer, int rows, int id>
struct Totals<Reducer, rows, 1, id> {
  struct Scratch {
    Reducer of_row[rows];
  };

  static CK_DEVICE void open() {}
  static CK_DEVICE void send(const Reducer& total, int row, int lane) {
    if (lane == 0) store(&shared<Scratch>().of_row[row], total);
  }
  static CK_DEVICE const Reducer* receive() { return shared<Scratch>().of_row; }
};

#if defined(CK_FAMILY_HOPPER)
template <class Reducer, int rows, int blocks, int id>
struct Totals {
  using AllGather = hopper::AllGather<Reducer, rows * blocks, id>;

  static CK_DEVICE void open() { AllGather::open(); }
  static CK_DEVICE void send(const Reducer& total, int row, int lane) {
    const int sender = row * blocks + block_index() % blocks;
    if (lane < blocks) AllGather::send(total, lane, sender, 0);
  }
  static CK_DEVICE const Reducer* receive() { return AllGather::receive(0); }
};
#endif

// Merges, once, a reducer over each row's threads where these are not neighbours. A block barrier
// must follow `post`, and with no cluster also `publish`.
template <class Reducer, int rows, int row_threads, int blocks, int id>
struct InterleavedMerge {
  using Shared = Totals<Reducer, rows, blocks, id>;
  struct Scratch {
    Reducer of_thread[rows][row_threads];
  };

  static CK_DEVICE void open() { Shared::open(); }

  static CK_DEVICE void post(const Reducer& reducer, int row, int row_thread) {
    store(&shared<Scratch>().of_thread[row][row_thread], reducer);
  }

  // How many neighbouring lanes merge one row.
  static CK_DEVICE constexpr int row_lanes() {
    int lanes = blocks;
    while (lanes < row_threads && lanes < wave_size) lanes *= 2;
    return lanes;
  }

  static CK_DEVICE void publish() {
    constexpr int lanes = row_lanes(), at_once = rows * row_threads / lanes;
    const int lane = lane_index() % lanes;
    for (int top = thread_index() / wave_size * (wave_size / lanes); top < rows; top += at_once) {
      const int row = lanes == wave_size ? top : top + lane_index() / lanes;
      Reducer total;
      CK_UNROLL
      for (int first = 0; first < row_threads; first += lanes) {
        const int i = first + lane;
        if (i < row_threads && row < rows) total.merge(load(&shared<Scratch>().of_thread[row][i]));
      }
      merge_lanes(total, lanes);
      if (row < rows) Shared::send(total, row, lane);
    }
  }

  static CK_DEVICE Reducer collect(int row) {
    const Reducer* totals = Shared::receive() + row * blocks;
    Reducer merged = load(totals);
    CK_UNROLL
    for (int block = 1; block < blocks; ++block) merged.merge(load(totals + block));
    return merged;
  }
};

// Merges, by halving, the `reducers` of a block's `rows` rows of threads into the first row's.
template <int block_threads, class Reducer, int N>
CK_DEVICE void merge_rows(Reducer (&reducers)[N], int row_threads, int rows) {
  // As many at once as 16 KB of shared memory hold.
  constexpr int fitting = max(1, 16384 / (block_threads * int(sizeof(Reducer))));
  constexpr int batch = min(N, fitting);
  struct Scratch {
    Reducer of_thread[batch][block_threads];
  };
  auto& scratch = shared<Scratch>().of_thread;
  const int thread = thread_index();
  const int row = thread / row_threads;
  CK_UNROLL
  for (int first = 0; first < N; first += batch) {
    const int count = min(batch, N - first);
    for (int remaining = rows; remaining > 1; remaining = ceil_div(remaining, 2)) {
      const int half = ceil_div(remaining, 2);
      if (half <= row && row < remaining) {
        CK_UNROLL
        for (int i = 0; i < count; ++i) store(&scratch[i][thread], reducers[first + i]);
      }
      sync_block();
      if (row + half < remaining) {
        CK_UNROLL
        for (int i = 0; i < count; ++i) {
          reducers[first + i].merge(load(&scratch[i][thread + half * row_threads]));
        }
      }
    }
    sync_block();
  }
}

}  // namespace ck::rows
