// dQ as a fifth product of the pass over the keys. That spares the pass over the queries, with its
// three products.
//
// The product sums over the keys of both consumers, which therefore put their scores' gradients in
// shared memory. Each tile of keys gives a share of dQ, and the shares meet in float32 totals.
// Those lie block by block as the lanes hold them, so all accesses are whole cache lines.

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

// One block of what a step adds to dQ. A block that `owns_heads` meets all keys of a head in turn.
// So it needs no atomics, and rounds each total when the last share has come.
template <class Problem>
struct Share {
  static constexpr int across = GradientBlock<Problem>::across;

  const Problem& problem;
  const Work& work;
  int row, column;  // within the step
  TileOrigin at;
  f32* totals;
  GradientBlock<Problem> sums;

  CK_DEVICE Share(const Problem& problem, const Work& work, const Step& step, int block)
      : problem(problem),
        work(work),
        row(block / across * wgmma_rows),
        column(block % across * Problem::dq_block_columns),
        at{work.batch, step.token + row, step.head} {
    const u32 head = Problem::owns_heads
                         ? block_index() * Problem::group + u32(at.head) % Problem::group
                         : flat_head<Problem>(at.batch, at.head);
    totals = sums.place(problem, head, at.token, block % across);
    if constexpr (Problem::owns_heads) {
      sums.fill(0);
      if (work.tile > 0) sums.read(totals);
    }
  }

  CK_DEVICE void deliver() const {
    const int next_key = (work.tile + 1) * Problem::tile_tokens;
    if constexpr (!Problem::owns_heads) {
      sums.add_to(totals);
    } else if (next_key >= Problem::n || (Problem::is_causal && next_key > at.token)) {
      sums.store_gradient(problem, at, column);
    } else {
      sums.write(totals);
    }
  }
};

// A step's gradients of the scores in shared memory, keys by queries.
template <class Problem>
struct TradedGradients {
  using T = typename Problem::Element;
  using Tile = HeadTile<T, Problem::tile_rows, Problem::step_rows, wgmma_rows>;

  Tile tile;

  CK_DEVICE void write(int consumer, const Weights<T, Problem::step_rows>& gradients) const {
    const int row = consumer * wgmma_rows + first_row_of_warp() + lane_index() % 16;
    CK_UNROLL
    for (int column = 0; column < Problem::step_rows; column += wgmma_depth) {
      const int byte = column % wgmma_rows * sizeof(T) + lane_index() / 16 * 16;
      const auto& four = gradients.words[column / wgmma_depth];
      store_matrices(
          tile.from(0, column - column % wgmma_rows).start + swizzled<Tile::row_bytes>(row, byte),
          {four[0], four[1], four[2], four[3]});
    }
    publish_to_tma();
  }

  template <class Keys>
  CK_DEVICE void start_product(Share<Problem>& share, Keys keys) const {
    const u64 a = tile.from(0, share.row).down_columns(),
              b = keys.from(0, share.column).down_columns();
    if constexpr (Problem::owns_heads) share.sums.pin();
    begin_products();
    CK_UNROLL
    for (int k = 0; k < Keys::rows; k += wgmma_depth) {
      multiply_async<T, T, false, false>(
          share.sums.values, advance_descriptor(a, Tile::offset(k, 0)),
          advance_descriptor(b, Keys::offset(k, 0)), Problem::owns_heads || k > 0);
    }
    commit_products();
  }
};

// A consumer's part in the fifth product.
template <class Problem>
class FifthProduct {
 public:
  CK_DEVICE FifthProduct(Pipeline<Problem>& pipeline, int consumer)
      : pipeline_(pipeline), consumer_(consumer) {}

  // Calls `start_next` to queue one more group of products.
  template <class Gradients, class StartNext>
  CK_DEVICE void add(const Gradients& gradients, const Work& work, const Step& step,
                     StartNext start_next) {
    auto& ring = pipeline_.traded;
    const TradedGradients<Problem> traded{{ring.stage()}};
    if constexpr (Problem::has_dq_warpgroup) {
      ring.await_emptied();
      traded.write(consumer_, gradients);
      sync_wave();
      if (lane_index() == 0) ring.filled().arrive();
      start_next();
    } else {
      // Wide heads leave no registers to a further warpgroup, so each consumer takes half of the
      // columns. With two stages, one barrier a step also tells that the earlier one is free again.
      traded.write(consumer_, gradients);
      Share<Problem> share(pipeline_.problem, work, step, consumer_);
      await_named<2 * warpgroup_threads>(1);
      traded.start_product(share, pipeline_.resident_qk());
      start_next();
      await_products<1>();
      share.sums.pin();
      share.deliver();
    }
    ring.position.advance();
  }

 private:
  Pipeline<Problem>& pipeline_;
  int consumer_;
};

// The work of the warpgroup that takes only this product.
template <class Problem>
CK_DEVICE void sum_shares(Pipeline<Problem>& pipeline, const Work& work) {
  const auto keys = pipeline.resident_qk();
  Walk<Problem> walk(pipeline.problem, work);
  CK_NO_UNROLL
  for (int left = work.steps; left > 0; --left) {
    const Step step = walk.next();
    Share<Problem> share(pipeline.problem, work, step, 0);
    pipeline.traded.await_filled();
    TradedGradients<Problem>{{uniform(pipeline.traded.stage())}}.start_product(share, keys);
    await_products<0>();
    share.sums.pin();
    pipeline.traded.release();
    if (left == 1) pipeline.resident.release();
    share.deliver();
  }
  if (work.steps == 0) pipeline.resident.release();
}

// Follows a pass with atomics. One warpgroup for each block of the totals.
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
