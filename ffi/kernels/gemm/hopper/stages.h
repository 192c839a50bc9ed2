// What every main loop has: a ring of stages, which the producer fills by TMA and the consumers
// release.

#pragma once

#include "kernels/gemm/hopper/group_maps.h"
#include "kernels/gemm/hopper/loader.h"
#include "kernels/gemm/hopper/ring.h"
#include "kernels/gemm/hopper/window_boxes.h"

namespace ck::hopper {

// `Readers` warpgroups multiply each stage. The matrices of a pair lie side by side in it.
template <class Problem, class LoaderB, int Readers, int Rows = RingOf<Problem>::a_rows>
struct Stages {
  using LoaderA = TmaLoader<typename Problem::A, typename Problem::AMap, Rows, Problem::a_box,
                            Problem::cluster_n, Problem::cluster_m>;
  static constexpr int b_bytes = Problem::accumulators * LoaderB::bytes;
  using Position = typename RingOf<Problem>::template Position<LoaderA::bytes, b_bytes>;

  static constexpr int readers = Readers;
  static constexpr int sharers = Problem::cluster_m * Problem::cluster_n;  // of a stage's loads
  static constexpr int bytes = Position::bytes;
  static constexpr int barriers = 2 * Problem::stages;

  static constexpr bool gathers_a = is_gathered<typename Problem::AMap>;
  static constexpr bool gathers_b = is_gathered<typename Problem::BMap>;
  static constexpr bool gathers = gathers_a || gathers_b;
  static constexpr int box_bytes =
      !gathers_a * LoaderA::bytes + b_bytes - gathers_b * LoaderB::bytes;
  static constexpr bool is_ragged = ragged_axis<Problem> != Ragged::none;
  static constexpr bool may_have_no_steps = is_ragged || has_own_depths<Problem>;

  const Problem& problem;
  SharedAddress ring;
  Barrier filled, emptied;
  Position position;

  CK_DEVICE Stages(const Problem& problem, SharedAddress ring, Barrier first)
      : problem(problem), ring(ring), filled(first), emptied(first[Problem::stages]) {}

  CK_DEVICE void initialize() const {
    for (int stage = 0; stage < Problem::stages; ++stage) {
      filled[stage].initialize(1 + gathers * warpgroup_threads);
      emptied[stage].initialize(readers * warpgroup_warps * sharers);
    }
  }

  // The producer's side: for the one thread that `leads`, or in a gather for its whole warpgroup.
  // Steps past the end of K load zeros.
  CK_DEVICE void load(const Tile& tile, bool leads) {
    const int rank = Scheduler<Problem>::rank();
    auto a_map = confined(problem.a_map(Index<0>{}, tile.batch), tile);
    auto b_map = confined(problem.b_map(Index<0>{}, tile.batch), tile);
    const auto second_b_map =
        confined(problem.b_map(Index<Problem::accumulators - 1>{}, tile.batch), tile);
    const u32 end = tile.k.begin + u32(tile.k.steps) * tile.k.stride;
    CK_NO_UNROLL
    for (u32 k = tile.k.begin; k < end; k += tile.k.stride, position.advance()) {
      const SharedAddress a = ring + position.a_offset();
      const SharedAddress b = ring + position.b_offset() + Position::b_start;
      const Barrier arrived = filled[position.stage];
      emptied[position.stage].wait(position.phase ^ 1);
      if (leads) {
        arrived.arrive_expecting(box_bytes - !position.loads_a() * LoaderA::bytes);
        if constexpr (!gathers_a) {
          if (position.loads_a()) LoaderA::load(a, a_map, tile.row, tile.row_end, k, arrived, rank);
        }
        if constexpr (!gathers_b) LoaderB::load(b, b_map, tile.column, problem.n, k, arrived, rank);
        if constexpr (Problem::accumulators == 2) {
          LoaderB::load(b + LoaderB::bytes, second_b_map, tile.column, problem.n, k, arrived, rank);
        }
      }
      if constexpr (gathers_a) a_map.copy_step(a, k);
      if constexpr (gathers_b) b_map.copy_step(b, k);
      if constexpr (gathers) arrived.arrive_after_copies();
    }
  }

  // A thread must outlive its copies, and a block the arrivals that its cluster sends to it.
  CK_DEVICE void drain() {
    if constexpr (gathers) {
      close_copy_group();
      await_copy_groups<0>();
    }
    if constexpr (sharers > 1) {
      for (int stage = 0; stage < Problem::stages; ++stage, position.advance()) {
        emptied[position.stage].wait(position.phase ^ 1);
      }
    }
  }

  CK_DEVICE void skip(u32 steps) { position.skip(steps); }

  // For a warpgroup that has no rows in a tile, and leaves the tensor cores to the others.
  CK_DEVICE void pass(const Tile& tile) {
    CK_NO_UNROLL
    for (int step = 0; step < tile.k.steps; ++step, position.advance()) {
      filled[position.stage].wait(position.phase);
      sync_wave();  // or a late lane could miss the phase
      release(position.stage);
    }
  }

 protected:
  CK_DEVICE void await_stage() const {
    filled[position.stage].wait(position.phase);
    if constexpr (gathers) fence_async_proxy();  // the gathered rows did not come by TMA
  }

  // Every block that copies into this stage must hear that it is free.
  CK_DEVICE void release(int stage) const {
    if constexpr (sharers == 1) {
      if (lane_index() == 0) emptied[stage].arrive();
    } else {
      if (lane_index() < sharers) emptied[stage].arrive_in(lane_index());
    }
  }
};

}  // namespace ck::hopper
