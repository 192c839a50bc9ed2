// Adds the share of the hidden keys to a pass that skipped them, where their score is a finite
// filling such as -1e9. They have one only for a query whose visible scores are about as low, so
// these launches nearly always read the rows' maxima and end. The rest is written to be plain.
// `_plan/attention/filling.py` generates the `Problem`.

#pragma once

#include "kernels/attention/scores.h"
#include "kernels/prefix_sum.h"

namespace ck::filling {

// The keys that the queries of one head do not see.
template <class Problem>
class HiddenKeys {
  using T = typename Problem::Accumulator;

 public:
  CK_DEVICE HiddenKeys(const Problem& problem, i64 batch)
      : scores_(problem, batch), filling_(problem.filling(batch)) {}

  CK_DEVICE T score(int row) const {
    T found;
    filling_.template for_run<1>(row, 0, [&](int, T value) { found = value; });
    return found;
  }

  // Whether they have any weight beside a score of `maximum`.
  CK_DEVICE bool count_beside(int row, T maximum) const {
    return math::exp(score(row) - maximum) > 0;
  }

  CK_DEVICE bool has(int row, int key) const { return scores_.hide(row, key, Vec<T, 1>{}, 1)[0]; }

  CK_DEVICE bool keeps(int row, int key) const {
    return has(row, key) && scores_.drop(row, key, Vec<T, 1>{1})[0];
  }

 private:
  Scores<Problem> scores_;
  typename Problem::Filling filling_;
};

template <class T, int N, class Matrix>
CK_DEVICE Vec<T, N> read_as(const Matrix& matrix, int row, int column = 0) {
  return convert<T>(read_run<N>(matrix, row, column));
}

template <class Matrix, class T, int N>
CK_DEVICE void write_rounded(const Matrix& matrix, int row, int column, const Vec<T, N>& run) {
  matrix.write(matrix.index(row, column), convert<typename Matrix::Element>(run));
}

// After a forward. A thread for each query.
template <class Problem>
CK_DEVICE void fill_output(const Problem& problem) {
  using T = typename Problem::Accumulator;
  constexpr int run = Problem::run;
  await_previous_kernel();
  const u32 blocks = problem.blocks_per_head, batch = block_index() / blocks;
  const int row = block_index() % blocks * Problem::threads + thread_index();
  if (row >= problem.m) return;
  const HiddenKeys<Problem> hidden(problem, batch);
  const T log_sum = read_as<T, 1>(problem.log_sum(batch), row)[0];
  const T stored = read_as<T, 1>(problem.maximum(batch), row)[0];
  const bool is_empty = log_sum == infinity<T>();
  const T visible_maximum = is_empty ? -infinity<T>() : stored;
  if (!hidden.count_beside(row, visible_maximum)) return;
  // A diverged model's rows stay NaN. With that for a maximum, the backward passes them by too.
  if (log_sum != log_sum) return write_rounded(problem.maximum(batch), row, 0, Vec<T, 1>{log_sum});

  int count = 0;
  for (int key = 0; key < problem.n; ++key) count += hidden.has(row, key);
  if (count == 0) return;
  const T maximum = max(visible_maximum, hidden.score(row));
  const T of_visible = is_empty ? 0 : math::exp((visible_maximum - maximum) + log_sum);
  const T of_each = math::exp(hidden.score(row) - maximum), total = of_visible + count * of_each;
  write_rounded(problem.maximum(batch), row, 0, Vec<T, 1>{maximum});
  write_rounded(problem.log_sum(batch), row, 0, Vec<T, 1>{math::log(total)});

  const auto out = problem.out(batch);
  const auto v = problem.v(batch);
  for (int column = 0; column < Problem::value_dim; column += run) {
    Vec<T, run> sums = {};
    for (int key = 0; key < problem.n; ++key) {
      if (hidden.keeps(row, key)) add_to(sums, read_as<T, run>(v, key, column));
    }
    const auto visible = is_empty ? Vec<T, run>{} : read_as<T, run>(out, row, column);
    CK_UNROLL
    for (int i = 0; i < run; ++i) {
      sums[i] = (of_visible * visible[i] + of_each * T(problem.dropout_scale) * sums[i]) / total;
    }
    write_rounded(out, row, column, sums);
  }
}

// After a backward, whose other gradients are whole: a filling depends on nothing. A thread for
// each key.
template <class Problem>
CK_DEVICE void fill_value_gradient(const Problem& problem) {
  using T = typename Problem::Accumulator;
  constexpr int run = Problem::run, group = Problem::group;
  constexpr int in_flight = 8;  // loads, whose latency is most of this launch's time
  await_previous_kernel();
  const u32 blocks = problem.blocks_per_head;
  const i64 first_head = i64{block_index() / blocks} * group;
  const int key = block_index() % blocks * Problem::threads + thread_index();

  bool is_needed = false;
  for (i64 batch = first_head; batch < first_head + group; ++batch) {
    const HiddenKeys<Problem> hidden(problem, batch);
    const auto maxima = problem.maximum(batch);
    for (int first = thread_index(); first < problem.m; first += in_flight * Problem::threads) {
      CK_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        const int row = min(first + i * Problem::threads, int(problem.m) - 1);
        is_needed |= hidden.count_beside(row, read_as<T, 1>(maxima, row)[0]);
      }
    }
  }
  if (block_prefix_sum<Problem::threads>(is_needed).all == 0 || key >= problem.n) return;

  const auto d_v = problem.d_v(first_head);
  for (int column = 0; column < Problem::value_dim; column += run) {
    auto sums = read_as<T, run>(d_v, key, column);
    for (i64 batch = first_head; batch < first_head + group; ++batch) {
      const HiddenKeys<Problem> hidden(problem, batch);
      for (int row = 0; row < problem.m; ++row) {
        const T maximum = read_as<T, 1>(problem.maximum(batch), row)[0];
        if (!hidden.count_beside(row, maximum) || !hidden.keeps(row, key)) continue;
        const T log_sum = read_as<T, 1>(problem.log_sum(batch), row)[0];
        const T weight = math::exp((hidden.score(row) - maximum) - log_sum);
        const auto d_out = read_as<T, run>(problem.d_out(batch), row, column);
        CK_UNROLL
        for (int i = 0; i < run; ++i) sums[i] += weight * T(problem.dropout_scale) * d_out[i];
      }
    }
    write_rounded(d_v, key, column, sums);
  }
}

}  // namespace ck::filling
