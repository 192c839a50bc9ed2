// The products of one tile: TMA fills a ring of stages, and warpgroups multiply them.

#pragma once

#include "kernels/gemm/hopper/group_maps.h"
#include "kernels/gemm/hopper/loader.h"
#include "kernels/gemm/hopper/ring.h"
#include "kernels/gemm/hopper/window_boxes.h"
#include "kernels/gemm/index_map.h"

namespace ck::hopper {

template <class Problem>
struct MainLoop {
  using A = typename Problem::A;
  using B = typename Problem::B;
  using Sum = typename Problem::Accumulator;

  // The matrices of a pair lie side by side in a stage, and one instruction multiplies by both.
  using LoaderA = TmaLoader<A, typename Problem::AMap, RingOf<Problem>::a_rows, Problem::a_box,
                            Problem::cluster_n, Problem::cluster_m>;
  using LoaderB =
      TmaLoader<B, typename Problem::BMap, Problem::tile_n, Problem::b_box, Problem::cluster_m, 1>;
  static constexpr int b_bytes = Problem::accumulators * LoaderB::bytes;
  using Position = typename RingOf<Problem>::template Position<LoaderA::bytes, b_bytes>;

  static constexpr int sharers = Problem::cluster_m * Problem::cluster_n;   // of a stage's loads
  static constexpr int team = Problem::ping_pong ? 1 : Problem::consumers;  // warpgroups on a tile
  static constexpr int slabs = Problem::tile_m / team / wgmma_rows;         // of each warpgroup
  static constexpr int slab_sums = Problem::tile_n * Problem::accumulators / 2;
  static constexpr int bytes = Position::bytes;
  static constexpr int barriers = 2 * Problem::stages;

  static constexpr bool gathers_a = is_gathered<typename Problem::AMap>;
  static constexpr bool gathers_b = is_gathered<typename Problem::BMap>;
  static constexpr bool gathers = gathers_a || gathers_b;
  static constexpr int box_bytes =
      !gathers_a * LoaderA::bytes + b_bytes - gathers_b * LoaderB::bytes;
  static constexpr bool is_ragged = ragged_axis<Problem> != Ragged::none;
  static constexpr bool may_have_no_steps = is_ragged || has_own_depths<Problem>;

  // The fp8 instruction keeps about 14 bits of a sum, so each stage's sum is added up outside it.
  // So is that of each block of K that has its own scales.
  static constexpr bool is_scaled = Problem::b_scale_block != 0;
  static constexpr bool promotes = is_scaled || (sizeof(A) == 1 && is_same<Sum, f32>);
  static constexpr int stage_instructions = stage_depth_bytes / wgmma_depth_bytes;

  using Sums = Sum[slabs][slab_sums];

  const Problem& problem;
  SharedAddress ring;
  Barrier filled, emptied;
  Position position;

  CK_DEVICE MainLoop(const Problem& problem, SharedAddress ring, Barrier first)
      : problem(problem), ring(ring), filled(first), emptied(first[Problem::stages]) {}

  CK_DEVICE void initialize() const {
    for (int stage = 0; stage < Problem::stages; ++stage) {
      filled[stage].initialize(1 + gathers * warpgroup_threads);
      emptied[stage].initialize(team * warpgroup_warps * sharers);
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
      emptied[position.stage].wait(position.lap ^ 1);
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
        emptied[position.stage].wait(position.lap ^ 1);
      }
    }
  }

  static CK_DEVICE void clear(Sums& sums) {
    CK_UNROLL
    for (int i = 0; i < slabs * slab_sums; ++i) sums[i / slab_sums][i % slab_sums] = 0;
  }

  CK_DEVICE void skip(u32 steps) { position.skip(steps); }

  // For a warpgroup that has no rows in a tile, and leaves the tensor cores to the others.
  CK_DEVICE void pass(const Tile& tile) {
    CK_NO_UNROLL
    for (int step = 0; step < tile.k.steps; ++step, position.advance()) {
      filled[position.stage].wait(position.lap);
      sync_wave();  // or a late lane could miss the phase
      release(position.stage);
    }
  }

  // The consumers' side: the sums of the rows from `row` of `tile`. Calls `issued` as soon
  // as the last product is under way.
  template <class Issued>
  CK_DEVICE void multiply(Sums& sums, const Tile& tile, int row, Issued issued) {
    if constexpr (promotes) {
      multiply_promoting(sums, tile, row);
      issued();
    } else {
      // A stage is released one step late, so that the tensor cores always have work queued.
      int previous = 0;
      CK_NO_UNROLL
      for (int step = 0; step < tile.k.steps; ++step, position.advance()) {
        await_stage();
        if (ends_in_padding(problem, tile, step)) {
          issue_step<stage_instructions - padding_instructions<Problem>>(sums, row, step > 0);
        } else {
          issue_step<stage_instructions>(sums, row, step > 0);
        }
        await_products<1>();
        if (step > 0) release(previous);
        previous = position.stage;
      }
      issued();
      await_products<0>();
      if (!may_have_no_steps || tile.k.steps > 0) release(previous);
      CK_UNROLL
      for (int slab = 0; slab < slabs; ++slab) pin_sums(sums[slab]);
    }
  }

 private:
  CK_DEVICE void await_stage() const {
    filled[position.stage].wait(position.lap);
    if constexpr (gathers) publish_to_tma();  // `wgmma` reads as TMA does
  }

  // While one warpgroup adds, the products of another keep the tensor cores busy.
  CK_DEVICE void multiply_promoting(Sums& sums, const Tile& tile, int row) {
    // A promotion covers `span` whole stages, or else one of a stage's `parts`.
    constexpr int span = Problem::promotion_steps;
    constexpr int parts = Problem::b_scale_block % LoaderB::depth == 0 ? 1 : 2;
    constexpr int count = stage_instructions / parts;
    const u32 end = tile.k.begin + u32(tile.k.steps) * tile.k.stride;
    clear(sums);
    CK_NO_UNROLL
    for (u32 k = tile.k.begin; k < end; k += span * tile.k.stride) {
      const Position start = position;
      CK_UNROLL
      for (int part = 0; part < parts; ++part) {
        const auto scales = read_scales(tile, k + part * (LoaderB::depth / parts));
        CK_UNROLL
        for (int slab = 0; slab < slabs; ++slab) {
          Sum partial[slab_sums];
          position = start;
          CK_UNROLL
          for (int i = 0; i < span; ++i, position.advance()) {
            if (part == 0 && slab == 0) await_stage();
            begin_products();
            issue<count>(partial, row, slab, part * count, i > 0);
            commit_products();
          }
          await_products<0>();
          pin_sums(partial);
          if (part == parts - 1 && slab == slabs - 1) release_from(start, span);
          CK_UNROLL
          for (int i = 0; i < slab_sums; ++i) sums[slab][i] += partial[i] * scales[i / 4][i % 2];
          pin_sums(sums[slab]);
        }
      }
    }
  }

  CK_DEVICE auto scales_of(const Tile& tile, int which) const {
    if constexpr (is_ragged) {
      return problem.b_scale(tile.batch, which, tile.group);
    } else {
      return problem.b_scale(tile.batch, which);
    }
  }

  // The scales of this lane's pairs of columns at position `k`; ones if B has none.
  CK_DEVICE auto read_scales(const Tile& tile, u32 k) const {
    constexpr int groups = Problem::tile_n / 8;
    Vec<Vec<f32, 2>, Problem::accumulators * groups> scales;
    if constexpr (is_scaled) {
      // Steps past the end of K multiply zeros, and columns past the end are not stored.
      const int block = min(k, u32(tile.k.end) - 1) / Problem::b_scale_block;
      const int first = tile.column + lane_index() % 4 * 2, count = int(problem.n) - first;
      CK_UNROLL
      for (int which = 0; which < Problem::accumulators; ++which) {
        const auto own = strided_map<LoaderB::k_major>(scales_of(tile, which)).moved(first, block);
        CK_UNROLL
        for (int j = 0; j < groups; ++j) {
          Vec<f32, 2>& pair = scales[which * groups + j];
          if constexpr (LoaderB::k_major) {
            pair[0] = own.template read<1>(8 * j, 0, count - 8 * j)[0];
            pair[1] = own.template read<1>(8 * j + 1, 0, count - 8 * j - 1)[0];
          } else {
            pair = own.template read<2>(8 * j, 0, count - 8 * j);
          }
        }
      }
    } else {
      CK_UNROLL
      for (int i = 0; i < Problem::accumulators * groups; ++i) scales[i][0] = scales[i][1] = 1;
    }
    return scales;
  }

  template <int count>
  CK_DEVICE void issue_step(Sums& sums, int row, bool add) const {
    begin_products();
    CK_UNROLL
    for (int slab = 0; slab < slabs; ++slab) issue<count>(sums[slab], row, slab, 0, add);
    commit_products();
  }

  // Starts `count` of the stage's instructions, from `first` on.
  template <int count>
  CK_DEVICE void issue(Sum (&sums)[slab_sums], int row, int slab, int first, bool add) const {
    const u64 a = advance_descriptor(LoaderA::descriptor(ring + LoaderA::offset(row, 0)),
                                     position.a_offset());
    const u64 b =
        advance_descriptor(LoaderB::descriptor(ring + Position::b_start), position.b_offset());
    CK_UNROLL
    for (int i = first; i < first + count; ++i) {
      multiply_async<A, B, LoaderA::k_major, LoaderB::k_major>(
          sums, advance_descriptor(a, LoaderA::offset(slab * wgmma_rows, i)),
          advance_descriptor(b, LoaderB::offset(0, i)), add || i > first);
    }
  }

  CK_DEVICE void release_from(Position at, int count) const {
    CK_UNROLL
    for (int i = 0; i < count; ++i, at.advance()) release(at.stage);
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
