// dQ as a fifth product of the pass over the keys. That spares the pass over the queries, with its
// three products.
//
// The product sums over the keys of both consumers, which therefore put their scores' gradients in
// shared memory. Each tile of keys gives a share of dQ, and the shares meet in float32 totals.
// Those lie block by block as the lanes hold them, so all accesses are whole cache lines.
//
//   sequences   who multiplies                       how the shares meet
//   short       a warpgroup that does nothing else   in order: one block `owns_heads`
//   long        each consumer, one block of a step   by atomics, and a last launch rounds them

#pragma once

#include "arch/hopper/arithmetic.h"
#include "arch/matrix/nvidia.h"
#include "kernels/attention/hopper/pipeline.h"

namespace ck::hopper::attention {

// 64 queries by some of dQ's columns, and their place among the totals.
template <class Problem>
struct GradientBlock : Sums<Problem::dq_block_columns> {
  using Sums<Problem::dq_block_columns>::count, Sums<Problem::dq_block_columns>::values;
  static constexpr int across = Problem::qk_columns / Problem::dq_block_columns;

  // Where this lane's first four values lie, for the queries from `token` of one head's totals.
  static CK_DEVICE f32* place(const Problem& problem, i64 head, int token, int column_block = 0) {
    const i64 number =
        (head * Problem::padded_queries + token) / wgmma_rows * across + column_block;
    const int thread = thread_index() % warpgroup_threads;
    return problem.dq_totals + number * count * warpgroup_threads + 4 * thread;
  }

  CK_DEVICE void read(const f32* totals) {
    CK_UNROLL
    for (int i = 0; i < count; i += 4) {
      const Vec<f32, 4> four = load_vec<4>(totals + i * warpgroup_threads);
      CK_UNROLL
      for (int j = 0; j < 4; ++j) values[i + j] = four[j];
    }
  }

  CK_DEVICE void write(f32* totals) const {
    CK_UNROLL
    for (int i = 0; i < count; i += 4) store_vec(totals + i * warpgroup_threads, four(i));
  }

  CK_DEVICE void add_to(f32* totals) const {
    CK_UNROLL
    for (int i = 0; i < count; i += 4) add_four(totals + i * warpgroup_threads, four(i));
  }

  CK_DEVICE void store_gradient(const Problem& problem, TileOrigin at, int column = 0) const {
    CK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int token = at.token + row_of_lane(half);
      const i64 row = (i64{at.batch} * Problem::m + token) * Problem::heads + at.head;
      store_row(*this, half, problem.gradient_scale, problem.dq + row * Problem::head_dim,
                first_column_of<Problem>(at.head) + column, Problem::head_dim, token < Problem::m);
    }
  }

 private:
  CK_DEVICE Vec<f32, 4> four(int i) const {
    return {values[i], values[i + 1], values[i + 2], values[i + 3]};
  }
};

// dS, a step's gradients of the scores, in shared memory: keys by queries.
template <class Problem>
struct DsTile {
  using T = typename Problem::Element;
  using Tile = HeadTile<T, Problem::tile_rows, Problem::step_rows, wgmma_rows>;

  Tile tile;

  CK_DEVICE void write(int consumer, const Weights<T, Problem::step_rows>& gradients) const {
    const int row = consumer * wgmma_rows + first_row_of_warp() + lane_index() % 16;
    CK_UNROLL
    for (int column = 0; column < Problem::step_rows; column += wgmma_depth) {
      const int byte = column % wgmma_rows * sizeof(T) + lane_index() / 16 * 16;
      const auto& four = gradients.words[column / wgmma_depth];
      stmatrix(
          tile.from(0, column - column % wgmma_rows).start + swizzled<Tile::row_bytes>(row, byte),
          {four[0], four[1], four[2], four[3]});
    }
    fence_async_proxy();
  }

  // Starts the product for the 64 queries from `row` on.
  template <class Keys>
  CK_DEVICE void start_product(GradientBlock<Problem>& sums, int row, Keys keys, bool add) const {
    const u64 a = tile.from(0, row).down_columns(), b = keys.down_columns();
    wgmma_fence();
    CK_UNROLL
    for (int k = 0; k < Keys::rows; k += wgmma_depth) {
      wgmma_async<T, T, false, false>(sums.values, advance_descriptor(a, Tile::offset(k, 0)),
                                      advance_descriptor(b, Keys::offset(k, 0)), add || k > 0);
    }
    wgmma_commit();
  }
};

// A consumer's part in a step's fifth product. Calls `start_next` to queue one more group of
// products, which runs while this one's sums leave.
template <class Problem, class Gradients, class StartNext>
CK_DEVICE void contribute_to_dq(Pipeline<Problem>& pipeline, int consumer, TileOrigin step,
                                const Gradients& gradients, StartNext start_next) {
  auto& ring = pipeline.ds;
  const DsTile<Problem> ds{{ring.stage()}};
  if constexpr (Problem::owns_heads) {
    ring.await_emptied();
    ds.write(consumer, gradients);
    sync_wave();
    if (lane_index() == 0) ring.filled().arrive();
    start_next();
  } else {
    // With two stages, one barrier a step also tells that the earlier one is free again.
    ds.write(consumer, gradients);
    sync_named_barrier<2 * warpgroup_threads>(1);
    constexpr int across = GradientBlock<Problem>::across;
    static_assert(Problem::step_rows / wgmma_rows * across == Problem::consumers);
    const int row = consumer / across * wgmma_rows, column_block = consumer % across;
    const auto keys = pipeline.resident_qk().from(0, column_block * Problem::dq_block_columns);
    GradientBlock<Problem> sums;
    ds.start_product(sums, row, keys, false);
    start_next();
    wgmma_wait<1>();
    sums.pin();
    const u32 head = flat_head<Problem>(step.batch, step.head);
    sums.add_to(sums.place(pipeline.problem, head, step.token + row, column_block));
  }
  ring.position.advance();
}

// The work of the warpgroup for dQ. Its block meets all keys of a head in turn, so it can round
// each total when the last share has come.
template <class Problem>
CK_DEVICE void sum_shares(Pipeline<Problem>& pipeline, const Work& work) {
  const Problem& problem = pipeline.problem;
  const auto keys = pipeline.resident_qk();
  const int next_key = (work.tile + 1) * Problem::tile_tokens;
  Walk<Problem> walk(problem, work);
  CK_NO_UNROLL
  for (int left = work.steps; left > 0; --left) {
    const Step step = walk.next();
    GradientBlock<Problem> sums;
    const u32 head = block_index() * Problem::group + u32(step.head) % Problem::group;
    f32* const totals = sums.place(problem, head, step.token);
    sums.fill(0);
    if (work.tile > 0) sums.read(totals);
    pipeline.ds.await_filled();
    sums.pin();
    DsTile<Problem>{{uniform(pipeline.ds.stage())}}.start_product(sums, 0, keys, true);
    wgmma_wait<0>();
    sums.pin();
    pipeline.ds.release();
    if (left == 1) pipeline.resident.release();

    if (next_key >= Problem::n || (Problem::is_causal && next_key > step.token)) {
      sums.store_gradient(problem, {work.batch, step.token, step.head});
    } else {
      sums.write(totals);
    }
  }
  if (work.steps == 0) pipeline.resident.release();
}

// Rounds dQ after a pass that has added to its totals atomically. A warpgroup takes one block.
template <class Problem>
CK_DEVICE void round_query_gradient(const Problem& problem) {
  await_previous_kernel();
  GradientBlock<Problem> sums;
  constexpr u32 blocks_down = Problem::padded_queries / wgmma_rows;
  const u32 down = block_index() / sums.across, head = down / blocks_down;
  const int token = down % blocks_down * wgmma_rows, column_block = block_index() % sums.across;
  sums.read(sums.place(problem, head, token, column_block));
  sums.store_gradient(problem, {int(head / Problem::heads), token, int(head % Problem::heads)},
                      column_block * Problem::dq_block_columns);
}

}  // namespace ck::hopper::attention
