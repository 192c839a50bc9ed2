// The order in which the main loop visits K where a group index names each row's scales: block by
// block, so that a step needs one scale for each column, as it does without an index.
// `_plan/gemm/sorting.py` generates the members of `Problem` that are used here.

#pragma once

#include "kernels/gemm/streaming/lanes.h"

namespace ck::streaming {

// sort.h writes it. The rows of each block are padded to whole pieces, in which `a` then has zeros.
template <int length, int piece>
struct alignas(16) Order {
  i32 rows[length];            // of `b`
  i32 blocks[length / piece];  // the row of the scales, for each piece
  i32 end;                     // how many of the rows are written
};

template <class Problem, class = void>
constexpr bool is_sorted = false;
template <class Problem>
constexpr bool is_sorted<Problem, decltype(void(Problem::order_length))> = true;

// There is one for each accumulator.
template <class Problem>
CK_DEVICE const auto& order_of(const Problem& problem, int which) {
  using Own = Order<Problem::order_length, Problem::b_scale_block>;
  return reinterpret_cast<const Own*>(problem.order)[which];
}

// What a lane needs of the order for one step. It is read a step early, since the addresses of
// the weights depend on it.
template <class Problem, bool = is_sorted<Problem>>
struct SortedRows {
  CK_DEVICE SortedRows(const Problem&, int, u32) {}
};

template <class Problem>
class SortedRows<Problem, true> {
  using Lane = Lanes<Problem>;
  static constexpr u32 piece = Problem::b_scale_block;

 public:
  CK_DEVICE SortedRows(const Problem& problem, int which, u32 k)
      : order_(order_of(problem, which)) {
    read(k);
  }

  // Past the order's end, the rows are undefined.
  CK_DEVICE void read(u32 k) {
    k = min(k, u32{Problem::order_length - Problem::step_depth});
    CK_UNROLL
    for (int i = 0; i < Lane::runs; ++i) {
      rows_[i] = load_vec<Lane::run>(&order_.rows[k + Lane::first_k() + i * Lane::run_stride]);
    }
    block_ = load(&order_.blocks[k / piece]);
  }

  // The row of `b` for the lane's value `k`.
  CK_DEVICE u32 row(int k) const { return rows_[k / Lane::run][k % Lane::run]; }

  // A k that would have the step's scales if there were no index.
  CK_DEVICE u32 k_of_scales() const { return block_ * piece; }

 private:
  const Order<Problem::order_length, piece>& order_;
  Vec<i32, Lane::run> rows_[Lane::runs];
  u32 block_;
};

}  // namespace ck::streaming
