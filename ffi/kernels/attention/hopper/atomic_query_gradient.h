// dQ as a fifth product of the pass over the keys, where it may be added in any order. That spares
// the pass over the queries, with its three products.
//
// A step's share of dQ is two blocks of 64 x 64, one for each consumer. Each needs the scores'
// gradients of both, which they trade through shared memory. The float32 totals lie block by block,
// as the lanes hold them, and `round_query_gradient` puts them in order.

#pragma once

#include "arch/matrix/nvidia.h"
#include "kernels/attention/hopper/pipeline.h"

namespace ck::hopper::attention {

using GradientBlock = Sums<wgmma_rows>;
constexpr int block_values = wgmma_rows * wgmma_rows;
constexpr int warp_values = block_values / warpgroup_warps;

// Where this lane's values from `i` to `i + 3` lie among those of its warp.
CK_DEVICE int place_in_warp(int i) { return i * wave_size + lane_index() * 4; }

template <class Problem>
class AtomicQueryGradient {
  using T = typename Problem::Element;
  using Traded = HeadTile<T, Problem::tile_rows, Problem::step_rows, wgmma_rows>;  // keys x queries
  static constexpr int blocks_across = Problem::qk_columns / wgmma_rows;

 public:
  CK_DEVICE AtomicQueryGradient(const Pipeline<Problem>& pipeline, int consumer)
      : pipeline_(pipeline), consumer_(consumer) {}

  // Calls `start_next` to queue one group of products, which runs while this one's sums leave.
  template <class StartNext>
  CK_DEVICE void add(const Weights<T, Problem::step_rows>& gradients, int batch, const Step& step,
                     StartNext start_next) {
    static_assert(Problem::consumers == 2 && Traded::boxes * blocks_across == 2);
    const Problem& problem = pipeline_.problem;
    const int down = consumer_ / blocks_across, across = consumer_ % blocks_across;

    // With two buffers, one barrier a step also tells that the earlier buffer is free again.
    const Traded traded{shared_address(pipeline_.workspace()) + buffer_ * Traded::bytes};
    buffer_ ^= 1;
    write(traded, gradients);
    publish_to_tma();
    await_named<2 * warpgroup_threads>(1);

    GradientBlock sums;
    start_product(sums, traded.from(0, down * wgmma_rows),
                  pipeline_.resident_qk().from(0, across * wgmma_rows));
    start_next();
    await_products<1>();
    sums.pin();

    const i64 head = flat_head<Problem>(batch, step.head);
    const i64 row =
        head * (Problem::padded_queries / wgmma_rows) + u32(step.token) / wgmma_rows + down;
    send(sums, problem.dq_totals + (row * blocks_across + across) * block_values);
  }

  // A block must outlive the reads of its shared memory.
  CK_DEVICE void drain() const {
    if constexpr (Problem::adds_query_gradient) await_store_reads<0>();
  }

 private:
  static CK_DEVICE int warp() { return thread_index() / wave_size % warpgroup_warps; }

  CK_DEVICE void write(Traded traded, const Weights<T, Problem::step_rows>& gradients) const {
    const int row = consumer_ * wgmma_rows + warp() * 16 + lane_index() % 16;
    CK_UNROLL
    for (int column = 0; column < Problem::step_rows; column += wgmma_depth) {
      const int byte = column % wgmma_rows * sizeof(T) + lane_index() / 16 * 16;
      const SharedAddress box = traded.start + column / wgmma_rows * Traded::box_bytes;
      const auto& four = gradients.words[column / wgmma_depth];
      store_matrices(box + swizzled<Traded::row_bytes>(row, byte),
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

  // Each warp stages its part, and has TMA add it to the totals.
  CK_DEVICE void send(const GradientBlock& sums, f32* totals) const {
#if CK_DIRECT
    CK_UNROLL
    for (int i = 0; i < sums.count; i += 4) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
                       totals + warp() * warp_values + place_in_warp(i)),
                   "f"(sums[i]), "f"(sums[i + 1]), "f"(sums[i + 2]), "f"(sums[i + 3])
                   : "memory");
    }
#else
    f32* staged = reinterpret_cast<f32*>(pipeline_.workspace() + 2 * Traded::bytes) +
                  consumer_ * block_values + warp() * warp_values;
    await_store_reads<0>();
    sync_wave();
    CK_UNROLL
    for (int i = 0; i < sums.count; i += 4) {
      store_vec(staged + place_in_warp(i),
                Vec<f32, 4>{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    }
    publish_to_tma();
    sync_wave();
    if (lane_index() == 0) {
      add_floats(totals + warp() * warp_values, shared_address(staged), warp_values);
      commit_stores();
    }
#endif
  }

  const Pipeline<Problem>& pipeline_;
  int consumer_, buffer_ = 0;
};

// One warpgroup for each block of the totals.
template <class Problem>
CK_DEVICE void round_query_gradient(const Problem& problem) {
  constexpr u32 blocks_across = Problem::qk_columns / wgmma_rows;
  constexpr u32 blocks_down = Problem::padded_queries / wgmma_rows;
  await_previous_kernel();
  const f32* totals = problem.dq_totals + i64(block_index()) * block_values +
                      thread_index() / wave_size * warp_values;
  GradientBlock sums;
  CK_UNROLL
  for (int i = 0; i < sums.count; i += 4) {
    const Vec<f32, 4> four = load_vec_once<4>(totals + place_in_warp(i));
    CK_UNROLL
    for (int j = 0; j < 4; ++j) sums[i + j] = four[j] * f32(problem.scale);
  }

  const u32 column = u32(block_index()) % blocks_across * wgmma_rows;
  const u32 row = u32(block_index()) / blocks_across, sequence = row / blocks_down;
  const i64 batch = sequence / Problem::heads, head = sequence % Problem::heads;
  CK_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int token = row % blocks_down * wgmma_rows + row_of_lane(half);
    const i64 number = (batch * Problem::m + token) * Problem::heads + head;
    store_row(sums, half, problem.dq + number * Problem::head_dim + column,
              Problem::head_dim - column, token < Problem::m);
  }
}

}  // namespace ck::hopper::attention
