// A wave's own ring of steps of `b` in shared memory, which keeps loads in flight without holding
// registers. It needs `b` stored (K, N), in whole strips and steps, with aligned rows.

#pragma once

#include "kernels/gemm/streaming/factors.h"

namespace ck::streaming {

// How a wave reads ahead: not at all, one step into registers, or with `stages` through a ring.
template <class Problem, class = void>
struct Lookahead {
  static constexpr bool exists = false;
  static constexpr int stages = 0;
};
template <class Problem>
struct Lookahead<Problem, decltype(void(Problem::ring_stages))> {
  static constexpr bool exists = true;
  static constexpr int stages = Problem::ring_stages;
};

template <class Problem, int stages = Lookahead<Problem>::stages>
class Ring {
  using Lane = Lanes<Problem>;
  using Map = typename Factors<Problem>::B;
  using Step = typename Weights<Problem>::Step;
  using Words = typename Weights<Problem>::Words;
  using Chunk = Vec<u32, 4>;

  // A stage has a row for each k of a lane and each group of lanes, the latter adjoining.
  static constexpr int groups = Problem::Unit::k_groups;
  static constexpr int row_chunks = Lane::slots * sizeof(Words) / sizeof(Chunk);
  static constexpr int chunk_columns = Lane::strip_columns / row_chunks;
  static constexpr int depth_per_copy = wave_size / row_chunks / groups;
  using Stage = Chunk[Lane::depth][groups][row_chunks];

  // Lanes that are served together read the same chunks of each group's row.
  static CK_DEVICE int swizzled(int chunk, int group) {
    return chunk ^ (group * row_chunks / groups & ~1);
  }

  // Lanes copy whole rows side by side, which is not how they multiply them.
  static CK_DEVICE int copied_chunk() { return lane_index() % row_chunks; }
  static CK_DEVICE int copied_group() { return lane_index() / row_chunks % groups; }
  static CK_DEVICE int copied_k() { return lane_index() / row_chunks / groups; }

 public:
  struct Memory {
    alignas(128) Stage rings[Problem::threads / wave_size][stages];
  };

  CK_DEVICE Ring(Memory& memory, const Map& b, i64 first_column, u32 k)
      : own_(memory.rings[thread_index() / u32{wave_size}]),
        b_(b.moved(first_column + copied_chunk() * chunk_columns,
                   k + copied_group() * Lane::run + copied_k())) {}

  // Fills the next stage with the next step, if that `exists`, and moves on by `stride` along K.
  CK_DEVICE void request(bool exists, u32 stride) {
    const int group = copied_group(), chunk = swizzled(copied_chunk(), group);
    if (exists) {
      static_for<Lane::depth / depth_per_copy>([&](int i) {
        const int k = i * depth_per_copy, step_k = k / Lane::run * Lane::run_stride + k % Lane::run;
        copy_async(&own_[stage_][k + copied_k()][group][chunk],
                   b_.matrix().address(b_.index(0, step_k)), true);
      });
    }
    close_copy_group();
    b_ = b_.moved(0, stride);
    stage_ = stage_ + 1 == stages ? 0 : stage_ + 1;
  }

  // Waits for the oldest step, whose stage the next request fills.
  CK_DEVICE void take(Step& step) const {
    constexpr int per_chunk = sizeof(Chunk) / sizeof(Words);
    const int group = Lane::first_k() / Lane::run, slot = Lane::slot();
    const int chunk = swizzled(slot / per_chunk, group);
    await_copy_groups<stages - 1>();
    sync_wave();
    static_for<Lane::depth>([&](int k) {
      step.loads[k] =
          load(reinterpret_cast<const Words*>(&own_[stage_][k][group][chunk]) + slot % per_chunk);
    });
    sync_wave();
  }

 private:
  Stage* own_;
  Map b_;
  int stage_ = 0;
};

template <class Problem>
class Ring<Problem, 0> {
 public:
  struct Memory {};

  template <class... Arguments>
  CK_DEVICE Ring(const Arguments&...) {}
  CK_DEVICE void request(bool, u32) {}
  CK_DEVICE void take(typename Weights<Problem>::Step&) const {}
};

}  // namespace ck::streaming
