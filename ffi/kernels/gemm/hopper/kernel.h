// The Hopper GEMM: persistent blocks, in which one thread issues the TMA loads and whole
// warpgroups multiply and finish tiles. `_plan/gemm/hopper_launch.py` generates its `Problem`.
//
// The consumer warpgroups either share each tile, which loads the fewest bytes for each product, or
// play ping-pong: each has its own tile, and multiplies while the others run their epilogues.

#pragma once

#include "kernels/gemm/hopper/cluster_sum.h"
#include "kernels/gemm/hopper/main_loop.h"
#include "kernels/gemm/hopper/schedule.h"
#include "kernels/gemm/hopper/tile_epilogue.h"

namespace ck::hopper {

template <class Problem, class Loop>
struct SharedLayout {
  alignas(1024) u8 tiles[Loop::bytes + TileEpilogue<Problem>::bytes()];
  Mailbox<Problem::cluster_k> mailbox;
  u64 loop_barriers[Loop::barriers];
  u64 epilogue_barriers[TileEpilogue<Problem>::barriers];
  u64 turns[Problem::consumers];  // in ping-pong, a phase ends when that consumer may multiply
};

template <class Problem, class Loop>
CK_DEVICE void produce(const Problem& problem, Loop& loop, bool leads) {
  const Scheduler<Problem> scheduler(problem);
  await_previous_kernel();
  const int count = scheduler.count();
  for (int turn = 0; turn < count; ++turn) loop.load(scheduler[turn], leads);
  loop.drain();
}

template <class Problem, class Loop>
CK_DEVICE void consume(const Problem& problem, Loop& loop, SharedLayout<Problem, Loop>& memory,
                       int warp) {
  using Layout = TileSums<Problem>;
  using Cluster = ClusterSum<Problem, Loop::bytes>;
  constexpr int teams = Problem::consumers / Loop::readers;
  const int consumer = warp / warpgroup_warps, team = consumer / Loop::readers;
  const int row = consumer % Loop::readers * Layout::slabs * wgmma_rows;
  // A dequantizing loop divides a tile by columns, so a short one leaves a warpgroup no sums.
  const bool gets_sums = Layout::team == Loop::readers || row < Problem::tile_m;
  const Barrier turns{shared_address(memory.turns)};
  const Scheduler<Problem> scheduler(problem);
  TileEpilogue<Problem> epilogue(problem, memory.tiles + Loop::bytes,
                                 {shared_address(memory.epilogue_barriers)}, warp);
  await_previous_kernel();

  // In ping-pong, a team passes over the stages of the other teams' tiles.
  for (int other = 0; other < teams - 1; ++other) {
    loop.skip(other < team ? scheduler[other].k.steps : 0);
  }
  int parity = team == 0;
  const int count = scheduler.count();
  for (int turn = Problem::ping_pong ? team : 0; turn < count; turn += teams, parity ^= 1) {
    typename Layout::Sums sums;
    // The first product overwrites the sums, but the assembler cannot tell: left undefined, they
    // would all keep their registers throughout the previous tile's epilogue.
    // The tile of a group, or of a stride phase, may also have no product at all.
    if constexpr (Problem::ping_pong || Problem::is_long_epilogue || Loop::may_have_no_steps) {
      Layout::clear(sums);
    }
    const Tile tile = scheduler[turn];
    const bool has_rows = ragged_axis<Problem> != Ragged::m || tile.row + row < tile.row_end;
    const bool finishes = Cluster::owns(warp) && gets_sums &&
                          (has_rows || Epilogue<Problem>::template reduces<Over::rows>);
    if (finishes) epilogue.begin(tile, row);
    if constexpr (teams > 1) turns[team].wait(parity);
    const auto end_turn = [&] {
      if (teams > 1 && lane_index() == 0) turns[(team + 1) % teams].arrive();
    };
    if (Loop::dequantizes || has_rows) {
      loop.multiply(sums, tile, row, end_turn);
    } else {
      loop.pass(tile);
      end_turn();
    }
    for (int later = 1; later < teams; ++later) loop.skip(scheduler[turn + later].k.steps);
    if constexpr (Problem::cluster_k > 1) {
      if (gets_sums) Cluster(memory.mailbox, memory.tiles).add(sums, warp);
    }
    if (finishes) epilogue.finish(sums);
  }
  epilogue.drain();
}

template <class Problem, class Loop = MainLoop<Problem>>
CK_DEVICE void gemm(const Problem& problem) {
  using Layout = SharedLayout<Problem, Loop>;
  static_assert(sizeof(Layout) == Problem::shared_bytes, "The plan has miscounted.");
  Layout& memory = shared<Layout>();
  Loop loop(problem, shared_address(memory.tiles), {shared_address(memory.loop_barriers)},
            memory.tiles);

  const int warp = uniform_warp_index();
  if (warp == 0 && elect_lane()) {
    if constexpr (!Loop::gathers_a) prefetch_tensor_map(problem.a_tensor0);
    if constexpr (!Loop::gathers_b) prefetch_tensor_map(problem.b_tensor0);
    loop.initialize();
    TileEpilogue<Problem>::initialize({shared_address(memory.epilogue_barriers)});
    const Barrier turns{shared_address(memory.turns)};
    for (int i = 0; i < Problem::consumers; ++i) turns[i].initialize(warpgroup_warps);
    fence_barrier_init();
  }
  if (warp == warpgroup_warps && elect_lane()) TileEpilogue<Problem>::prefetch_maps(problem);
  sync_block();
  if constexpr (Loop::sharers > 1) sync_cluster();

  // The producer needs few registers, and the consumers share all the rest.
  constexpr bool is_busy = Loop::gathers || Loop::dequantizes;
  constexpr int producer_registers = Problem::consumers == 3 ? 32 : is_busy ? 56 : 24;
  constexpr int consumer_registers = Problem::consumers == 3 ? 160 : is_busy ? 224 : 240;
  if (warp < warpgroup_warps) {
    shrink_registers<producer_registers>();
    if constexpr (Loop::gathers) {
      produce(problem, loop, thread_index() == 0);
    } else if (warp == 0 && elect_lane()) {
      produce(problem, loop, true);
    }
    if constexpr (Loop::dequantizes) {
      if (warp > 0) loop.supply_scales();
    }
    if constexpr (Problem::cluster_k > 1) {
      if (warp == 0) ClusterSum<Problem, Loop::bytes>(memory.mailbox, memory.tiles).open();
    }
  } else {
    grow_registers<consumer_registers>();
    consume(problem, loop, memory, warp - warpgroup_warps);
  }
}

}  // namespace ck::hopper
