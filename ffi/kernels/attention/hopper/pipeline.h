// What the three passes share: persistent blocks, in which one thread finds work and issues the TMA
// loads, and one or two warpgroups consume them.
//
// A piece of work keeps a tile of one side *resident*, and *streams* the other side past it:
//
//   pass             resident   streamed
//   forward          Q          K, V
//   query gradient   Q, dO      K, V
//   key gradients    K, V       Q, dO, and the queries' statistics
//
// So each side has a "qk" tile, of the keys' width, and a "vo" tile, of the values' width.
//
// TMA is slow on rows that are no whole cache lines. For such heads the producer's whole warpgroup
// copies the tiles instead, into the same layout.

#pragma once

#include "arch/hopper/ring.h"
#include "kernels/attention/hopper/products.h"
#include "kernels/attention/hopper/schedule.h"
#include "kernels/attention/hopper/statistics.h"

namespace ck::hopper::attention {

constexpr int producer_barrier = 15;  // the consumers name theirs from 1 on

template <class Problem>
struct Pipeline {
  template <int Rows>
  using QkTile = HeadTile<typename Problem::Element, Rows, Problem::qk_columns, Problem::qk_box>;
  template <int Rows>
  using VoTile = HeadTile<typename Problem::Element, Rows, Problem::vo_columns, Problem::vo_box>;
  using ResidentQk = QkTile<Problem::tile_rows>;
  using ResidentVo = VoTile<Problem::tile_rows>;
  using StreamedQk = QkTile<Problem::step_rows>;
  using StreamedVo = VoTile<Problem::step_rows>;

  // A step's statistics follow its Q.
  static constexpr int statistics_bytes =
      Problem::streams_queries ? sizeof(Statistics<Problem>) * Problem::step_rows : 0;
  static constexpr int resident_bytes =
      ResidentQk::bytes + Problem::is_backward * ResidentVo::bytes;

  using ResidentRing = Ring<Problem::resident_stages, resident_bytes>;
  using QkRing =
      Ring<Problem::qk_stages, ceil_div(StreamedQk::bytes + statistics_bytes, 1024) * 1024>;
  using VoRing = Ring<Problem::vo_stages, StreamedVo::bytes>;
  // For fifth_product.h.
  using TradedRing =
      Ring<2, Problem::has_fifth_product * Problem::tile_rows * Problem::step_rows * 2>;

  struct Memory {
    alignas(1024) u8 tiles[ResidentRing::bytes + QkRing::bytes + VoRing::bytes + TradedRing::bytes];
    Work work[Problem::resident_stages];
    u32 next_numbers[2];
    u64 barriers[ResidentRing::barriers + QkRing::barriers + VoRing::barriers +
                 TradedRing::barriers];
  };
  static_assert(sizeof(Memory) == Problem::shared_bytes,
                "the planner counts shared memory wrongly");

  const Problem& problem;
  Memory& memory;
  ResidentRing resident;
  QkRing qk;
  VoRing vo;
  TradedRing traded;

  CK_DEVICE explicit Pipeline(const Problem& problem)
      : problem(problem),
        memory(dynamic_shared<Memory>()),
        resident{shared_address(memory.tiles), {shared_address(memory.barriers)}},
        qk{resident.start + resident.bytes, resident.first_barrier[resident.barriers]},
        vo{qk.start + qk.bytes, qk.first_barrier[qk.barriers]},
        traded{vo.start + vo.bytes, vo.first_barrier[vo.barriers]} {}

  // The consumers' side.
  CK_DEVICE ResidentQk resident_qk() const { return {uniform(resident.stage())}; }
  CK_DEVICE ResidentVo resident_vo() const { return {resident_qk().start + ResidentQk::bytes}; }
  CK_DEVICE StreamedQk await_qk() const { return {await_stage(qk)}; }
  CK_DEVICE StreamedVo await_vo(bool is_due = true) const { return {await_stage(vo, is_due)}; }

  CK_DEVICE const f32* statistics() const {
    const u8* stage = memory.tiles + resident.bytes + (qk.stage() - qk.start);
    return reinterpret_cast<const f32*>(stage + StreamedQk::bytes);
  }

  // A consumer waits for its next resident tile. Returns false once there is no more work.
  CK_DEVICE bool await_work(Work& work) const {
    resident.await_filled();
    if constexpr (Problem::copies_rows) publish_to_tma();  // `wgmma` reads as TMA does
    sync_wave();  // or the compiler takes all that follows for divergent
    work = uniform(load(&memory.work[resident.position.stage]));
    return work.steps >= 0;
  }

  // Calls `consume(pipeline, consumer)` in each consumer, and `sum_dq(pipeline)` in a last
  // warpgroup if there is one for dQ.
  template <class Consume, class SumDq = int>
  CK_DEVICE void run(Consume consume, SumDq sum_dq = {}) {
    const int warp = uniform_warp_index();
    if (warp == 0 && elect_lane()) initialize();
    sync_block();
    await_previous_kernel();

    // The producer needs few registers. A core with a lone consumer has enough for both.
    constexpr bool moves_registers = Problem::consumers * Problem::blocks_per_core > 1;
    if (warp < warpgroup_warps) {
      if constexpr (moves_registers) shrink_registers<Problem::producer_registers>();
      if constexpr (Problem::copies_rows) {
        produce(thread_index() == 0);
      } else if (warp == 0 && elect_lane()) {
        produce(true);
      }
    } else if (!Problem::has_dq_warpgroup || warp < (1 + Problem::consumers) * warpgroup_warps) {
      if constexpr (moves_registers) grow_registers<Problem::consumer_registers>();
      consume(*this, warp / warpgroup_warps - 1);
    } else if constexpr (Problem::has_dq_warpgroup) {
      shrink_registers<Problem::dq_registers>();
      sum_dq(*this);
    }
  }

 private:
  template <class AnyRing>
  static CK_DEVICE SharedAddress await_stage(const AnyRing& ring, bool is_due = true) {
    const SharedAddress stage = uniform(ring.stage());
    if (is_due) ring.await_filled();
    if constexpr (Problem::copies_rows) publish_to_tma();
    return stage;
  }

  CK_DEVICE void initialize() const {
    if constexpr (!Problem::copies_rows) {
      prefetch_map(problem.resident_qk);
      prefetch_map(problem.streamed_qk);
      prefetch_map(problem.streamed_vo);
    }
    constexpr int writers = 1 + Problem::copies_rows * warpgroup_threads;
    constexpr int readers = Problem::consumers * warpgroup_warps;
    resident.initialize(writers, readers + Problem::has_dq_warpgroup * warpgroup_warps);
    qk.initialize(writers, readers);
    vo.initialize(writers, readers);
    if constexpr (Problem::has_dq_warpgroup) traded.initialize(readers, warpgroup_warps);
    publish_barriers();
  }

  // The producer's side: for the one thread that `leads`, or for its whole warpgroup.
  CK_DEVICE void produce(bool leads) {
    const Schedule<Problem> schedule{problem};
    u32 number = schedule.first();
    for (int turn = 0; number < u32(problem.sequences) * Problem::tiles; turn ^= 1) {
      const Work work = schedule[number];
      load_resident(work, leads);
      Walk<Problem> walk(problem, work);
      CK_NO_UNROLL
      for (int n = 0; n < work.steps; ++n) load_step(work.batch, walk.next(), leads);
      if constexpr (Problem::copies_rows && Problem::is_dynamic) {
        if (leads) store(&memory.next_numbers[turn], schedule.after(number));
        sync_warpgroup(producer_barrier);
        number = load(&memory.next_numbers[turn]);
      } else {
        number = schedule.after(number);
      }
    }
    fill(resident, 0, leads, [&] {
      if (leads) store(&memory.work[resident.position.stage].steps, -1);
    });
    if constexpr (Problem::copies_rows) {  // a thread must outlive its copies
      close_copy_group();
      await_copy_groups<0>();
    }
  }

  // Calls `start_copies` once the next stage is free. TMA will bring `bytes` of it.
  template <class AnyRing, class StartCopies>
  static CK_DEVICE void fill(AnyRing& ring, int bytes, bool leads, StartCopies start_copies) {
    ring.await_emptied();
    start_copies();
    if (leads) ring.filled().arrive_expecting(bytes);
    if constexpr (Problem::copies_rows) ring.filled().arrive_after_copies();
    ring.position.advance();
  }

  template <bool of_queries, int values, class Tile, class Source>
  static CK_DEVICE void load_tile(Tile tile, const Source& source, TileOrigin at, Barrier arrived) {
    const int first = first_column_of<Problem>(at.head);
    if constexpr (Problem::copies_rows) {
      constexpr int heads = of_queries ? Problem::heads : Problem::heads / Problem::group;
      tile.template copy<(of_queries ? Problem::m : Problem::n), heads, values>(source, at, first);
    } else {
      tile.load(source, at, first, arrived);
    }
  }

  CK_DEVICE void load_resident(const Work& work, bool leads) {
    // Packed heads may leave the tile's last rows unfilled. Their results are never stored.
    constexpr int filled_rows =
        Problem::tile_tokens * Problem::packed_heads * !Problem::copies_rows;
    constexpr bool of_queries = !Problem::streams_queries;
    const TileOrigin at{work.batch, work.tile * Problem::tile_tokens, work.head};
    fill(resident, resident_bytes / Problem::tile_rows * filled_rows, leads, [&] {
      if constexpr (Problem::prefetches_output) {
        if (leads) ResidentVo::prefetch(problem.output_map, at, first_column_of<Problem>(at.head));
      }
      if (leads) store(&memory.work[resident.position.stage], work);
      load_tile<of_queries, Problem::head_dim>(ResidentQk{resident.stage()}, problem.resident_qk,
                                               at, resident.filled());
      if constexpr (Problem::is_backward) {
        load_tile<of_queries, Problem::value_dim>(ResidentVo{resident.stage() + ResidentQk::bytes},
                                                  problem.resident_vo, at, resident.filled());
      }
    });
  }

  CK_DEVICE void load_step(int batch, const Step& step, bool leads) {
    constexpr bool of_queries = Problem::streams_queries, by_tma = !Problem::copies_rows;
    const TileOrigin at{batch, step.token, step.head};
    fill(qk, by_tma * StreamedQk::bytes + statistics_bytes, leads, [&] {
      load_tile<of_queries, Problem::head_dim>(StreamedQk{qk.stage()}, problem.streamed_qk, at,
                                               qk.filled());
      if constexpr (Problem::streams_queries) {
        if (!leads) return;
        load_box(qk.stage() + StreamedQk::bytes, problem.statistics_map,
                 {step.token, 0, step.head, batch}, qk.filled());
      }
    });
    fill(vo, by_tma * StreamedVo::bytes, leads, [&] {
      load_tile<of_queries, Problem::value_dim>(StreamedVo{vo.stage()}, problem.streamed_vo, at,
                                                vo.filled());
    });
  }
};

}  // namespace ck::hopper::attention
