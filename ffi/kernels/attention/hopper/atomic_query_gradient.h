// dQ as a fifth product of the pass over the keys, where it may be added in any order. That spares
// the pass over the queries, with its three products.
//
// A step's share of dQ is 64 queries by 128 columns, and each consumer takes a block of 64 columns.
// Each needs the scores' gradients of both, which they trade through shared memory. The float32
// totals lie block by block as the lanes hold them, and `round_query_gradient` puts them in order.

#pragma once

#include "arch/hopper/arithmetic.h"
#include "arch/matrix/nvidia.h"
#include "kernels/attention/hopper/pipeline.h"

namespace ck::hopper::attention {

using GradientBlock = Sums<wgmma_rows>;

// Where this lane's values from `i` to `i + 3` lie in block `number` of the totals.
CK_DEVICE i64 place_in_totals(i64 number, int i) {
  const int thread = thread_index() % warpgroup_threads;
  return (number * GradientBlock::count + i) * warpgroup_threads + 4 * thread;
}

template <class Problem>
class AtomicQueryGradient {
  using T = typename Problem::Element;
  using Traded = HeadTile<T, Problem::tile_rows, wgmma_rows, wgmma_rows>;  // keys by queries

 public:
  CK_DEVICE AtomicQueryGradient(const Pipeline<Problem>& pipeline, int consumer)
      : pipeline_(pipeline), consumer_(consumer) {}

  // Calls `start_next` to queue one group of products, which runs while this one's sums leave.
  template <class StartNext>
  CK_DEVICE void add(const Weights<T, wgmma_rows>& gradients, int batch, const Step& step,
                     StartNext start_next) {
    static_assert(Problem::consumers == 2 && Problem::qk_columns == 2 * wgmma_rows);
    // With two buffers, one barrier a step also tells that the earlier buffer is free again.
    const Traded traded{pipeline_.workspace() + buffer_ * Traded::bytes};
    buffer_ ^= 1;
    write(traded, gradients);
    publish_to_tma();
    await_named<2 * warpgroup_threads>(1);

    GradientBlock sums;
    start_product(sums, traded, pipeline_.resident_qk().from(0, consumer_ * wgmma_rows));
    start_next();
    await_products<1>();
    sums.pin();

    const i64 query =
        i64(flat_head<Problem>(batch, step.head)) * Problem::padded_queries + step.token;
    f32* const totals =
        pipeline_.problem.dq_totals + place_in_totals(query / wgmma_rows * 2 + consumer_, 0);
    CK_UNROLL
    for (int i = 0; i < sums.count; i += 4) {
      add_four(totals + i * warpgroup_threads, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    }
  }

 private:
  CK_DEVICE void write(Traded traded, const Weights<T, wgmma_rows>& gradients) const {
    const int row = consumer_ * wgmma_rows + first_row_of_warp() + lane_index() % 16;
    CK_UNROLL
    for (int column = 0; column < wgmma_rows; column += wgmma_depth) {
      const int byte = column * sizeof(T) + lane_index() / 16 * 16;
      const auto& four = gradients.words[column / wgmma_depth];
      store_matrices(traded.start + swizzled<Traded::row_bytes>(row, byte),
                     {four[0], four[1], four[2], four[3]});
    }
  }

  template <class Keys>
  static CK_DEVICE void start_product(GradientBlock& sums, Traded traded, Keys keys) {
    const u64 a = traded.down_columns(), b = keys.down_columns();
    begin_products();
    CK_UNROLL
    for (int k = 0; k < Keys::rows; k += wgmma_depth) {
      multiply_async<T, T, false, false>(sums.values, advance_descriptor(a, Traded::offset(k, 0)),
                                         advance_descriptor(b, Keys::offset(k, 0)), k > 0);
    }
    commit_products();
  }

  const Pipeline<Problem>& pipeline_;
  int consumer_, buffer_ = 0;
};

// One warpgroup for each block of the totals.
template <class Problem>
CK_DEVICE void round_query_gradient(const Problem& problem) {
  await_previous_kernel();
  GradientBlock sums;
  CK_UNROLL
  for (int i = 0; i < sums.count; i += 4) {
    const Vec<f32, 4> four =
        load_vec_once<4>(problem.dq_totals + place_in_totals(block_index(), i));
    CK_UNROLL
    for (int j = 0; j < 4; ++j) sums[i + j] = four[j];
  }

  constexpr u32 blocks_down = Problem::padded_queries / wgmma_rows;
  const u32 down = block_index() / 2, flat_head = down / blocks_down;
  const i64 batch = flat_head / Problem::heads, head = flat_head % Problem::heads;
  const int column = block_index() % 2 * wgmma_rows;
  CK_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int token = down % blocks_down * wgmma_rows + row_of_lane(half);
    const i64 row = (batch * Problem::m + token) * Problem::heads + head;
    store_row(sums, half, problem.gradient_scale, problem.dq + row * Problem::head_dim + column,
              Problem::head_dim - column, token < Problem::m);
  }
}

}  // namespace ck::hopper::attention
