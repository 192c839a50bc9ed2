// What the three passes share: persistent blocks, in which one thread finds work and issues the TMA
// loads, and up to three warpgroups consume them.
//
// A piece of work keeps a tile of one side *resident*, and *streams* the other side past it:
//
//   pass             resident   streamed
//   forward          Q          K, V
//   query gradient   Q, dO      K, V
//   key gradients    K, V       Q, dO, and the queries' statistics
//
// So each side has a "qk" tile, of the keys' width, and a "vo" tile, of the values' width.

#pragma once

#include "arch/hopper/ring.h"
#include "kernels/attention/hopper/products.h"
#include "kernels/attention/hopper/schedule.h"
#include "kernels/attention/hopper/statistics.h"

namespace ck::hopper::attention {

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
  using DsRing =  // for fifth_product.h
      Ring<2, Problem::has_fifth_product * Problem::tile_rows * Problem::step_rows * 2>;

  struct Memory {
    alignas(1024) u8 tiles[ResidentRing::bytes + QkRing::bytes + VoRing::bytes + DsRing::bytes];
    Work work[Problem::resident_stages];
    u64 barriers[ResidentRing::barriers + QkRing::barriers + VoRing::barriers + DsRing::barriers];
  };
  static_assert(sizeof(Memory) == Problem::shared_bytes, "The plan has miscounted.");

  const Problem& problem;
  Memory& memory;
  ResidentRing resident;
  QkRing qk;
  VoRing vo;
  DsRing ds;

  CK_DEVICE explicit Pipeline(const Problem& problem)
      : problem(problem),
        memory(dynamic_shared<Memory>()),
        resident{shared_address(memory.tiles), {shared_address(memory.barriers)}},
        qk{resident.start + resident.bytes, resident.first_barrier[resident.barriers]},
        vo{qk.start + qk.bytes, qk.first_barrier[qk.barriers]},
        ds{vo.start + vo.bytes, vo.first_barrier[vo.barriers]} {}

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
    sync_wave();  // or the compiler takes all that follows for divergent
    work = uniform(load(&memory.work[resident.position.stage]));
    return work.steps >= 0;
  }

  // Calls `consume(pipeline, consumer)` in each consumer. A block that `owns_heads` has one more
  // warpgroup, which calls `sum_dq(pipeline)`.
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
      if (warp == 0 && elect_lane()) produce();
    } else if (!Problem::owns_heads || warp < (1 + Problem::consumers) * warpgroup_warps) {
      if constexpr (moves_registers) grow_registers<Problem::consumer_registers>();
      consume(*this, warp / warpgroup_warps - 1);
    } else if constexpr (Problem::owns_heads) {
      shrink_registers<512 - 2 * Problem::consumer_registers - Problem::producer_registers>();
      sum_dq(*this);
    }
  }

 private:
  template <class AnyRing>
  static CK_DEVICE SharedAddress await_stage(const AnyRing& ring, bool is_due = true) {
    const SharedAddress stage = uniform(ring.stage());
    if (is_due) ring.await_filled();
    return stage;
  }

  CK_DEVICE void initialize() const {
    prefetch_tensor_map(problem.resident_qk);
    prefetch_tensor_map(problem.streamed_qk);
    prefetch_tensor_map(problem.streamed_vo);
    constexpr int readers = Problem::consumers * warpgroup_warps;
    resident.initialize(1, readers + Problem::owns_heads * warpgroup_warps);
    qk.initialize(1, readers);
    vo.initialize(1, readers);
    if constexpr (Problem::owns_heads) ds.initialize(readers, warpgroup_warps);
    fence_barrier_init();
  }

  CK_DEVICE void produce() {
    const Schedule<Problem> schedule{problem};
    for (u32 number = schedule.first(); number < u32(problem.sequences) * Problem::tiles;) {
      const Work work = schedule[number];
      load_resident(work);
      Walk<Problem> walk(problem, work);
      CK_NO_UNROLL
      for (int n = 0; n < work.steps; ++n) load_step(work.batch, walk.next());
      number = schedule.after(number);
    }
    resident.await_emptied();
    store(&memory.work[resident.position.stage].steps, -1);
    resident.filled().arrive();
  }

  CK_DEVICE void load_resident(const Work& work) {
    // Packed heads may leave the tile's last rows unfilled. Their results are never stored.
    constexpr int filled_rows = Problem::tile_tokens * Problem::packed_heads;
    const TileOrigin at{work.batch, work.tile * Problem::tile_tokens, work.head};
    const int column = first_column_of<Problem>(at.head);
    resident.await_emptied();
    store(&memory.work[resident.position.stage], work);
    resident.filled().arrive_expecting(resident_bytes / Problem::tile_rows * filled_rows);
    ResidentQk{resident.stage()}.load(problem.resident_qk, at, column, resident.filled());
    if constexpr (Problem::is_backward) {
      ResidentVo{resident.stage() + ResidentQk::bytes}.load(problem.resident_vo, at, column,
                                                            resident.filled());
    }
    resident.position.advance();
  }

  CK_DEVICE void load_step(int batch, const Step& step) {
    const TileOrigin at{batch, step.token, step.head};
    const int column = first_column_of<Problem>(at.head);
    qk.await_emptied();
    qk.filled().arrive_expecting(StreamedQk::bytes + statistics_bytes);
    StreamedQk{qk.stage()}.load(problem.streamed_qk, at, column, qk.filled());
    if constexpr (Problem::streams_queries) {
      tma_load(qk.stage() + StreamedQk::bytes, problem.statistics_map,
               {step.token, 0, step.head, batch}, qk.filled());
    }
    qk.position.advance();

    vo.await_emptied();
    vo.filled().arrive_expecting(StreamedVo::bytes);
    StreamedVo{vo.stage()}.load(problem.streamed_vo, at, column, vo.filled());
    vo.position.advance();
  }
};

}  // namespace ck::hopper::attention
