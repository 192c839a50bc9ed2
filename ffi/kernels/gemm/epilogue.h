// What every GEMM main loop does with its accumulators: read the epilogue's operands, apply the
// fused function, round once and store. It works on runs of N columns of one row.
//
// `_plan/gemm/epilogue.py` generates the members of `Problem` that are used here.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/mapped.h"
#include "kernels/gemm/store.h"
#include "kernels/list.h"

namespace ck {

// Whether the product's rows are not those of the results. `stored_row(batch, row)` then maps them.
template <class Problem, class = void>
constexpr bool moves_rows = false;
template <class Problem>
constexpr bool moves_rows<Problem, decltype(void(Problem::moves_rows))> = true;

// Accumulator `which`, rolled back by `shift` columns within each `period`. That is the other
// element of a pair that a rotary embedding turns.
template <int accumulator, int by, int within>
struct Partner {
  static constexpr int which = accumulator, shift = by, period = within;

  static constexpr u32 column(u32 own) { return own / period * period + (own + shift) % period; }
};

namespace detail {

template <int... Is>
struct Indices {};
template <int N, int... Is>
struct CountTo : CountTo<N - 1, N - 1, Is...> {};
template <int... Is>
struct CountTo<0, Is...> {
  using Type = Indices<Is...>;
};

// A function of each element's own values is `Problem::apply`. One that needs its position, or
// other columns, is `apply_at` and comes with a list of `Partners`.
template <class Problem, class = void>
struct FunctionOf {
  static constexpr bool is_positional = false;
  using Partners = List<>;
};
template <class Problem>
struct FunctionOf<Problem, Conditional<true, void, typename Problem::Partners>> {
  static constexpr bool is_positional = true;
  using Partners = typename Problem::Partners;
};

}  // namespace detail

template <class Problem, class = typename Problem::Operands, class = typename Problem::Stores,
          class = typename detail::FunctionOf<Problem>::Partners>
class Epilogue;

// In all methods `column` is a multiple of N, and only the first `count` columns of the run are
// touched: pass `count_before<N>(column, problem.n)` at the right edge and 0 below the last row.
template <class Problem, class... Operands, class... Stores, class... Partners>
class Epilogue<Problem, List<Operands...>, List<Stores...>, List<Partners...>> {
 public:
  static constexpr int operand_count = sizeof...(Operands);
  static constexpr int result_count = sizeof...(Stores);
  static constexpr int partner_count = sizeof...(Partners);
  static constexpr int product_count = Problem::accumulators + partner_count;
  template <Over axis>
  static constexpr bool reduces = ((Stores::reduces == axis) || ...);
  // Enough bytes for the largest reducer.
  static constexpr int reducer_bytes = ((sizeof(typename Stores::Reducer) > 8) || ...) ? 16 : 8;

  template <int I>
  using OperandAt = typename List<Operands...>::template At<I>;
  template <int I>
  using StoreAt = typename List<Stores...>::template At<I>;
  template <int I>
  using PartnerAt = typename List<Partners...>::template At<I>;

  // The accumulators, and then their partners.
  template <int N>
  using Products = Vec<Vec<typename Problem::Accumulator, N>, product_count>;
  template <int N>
  using Inputs = Tuple<Vec<typename Operands::Element, N>...>;
  template <int N>
  using Outputs = Tuple<Vec<typename Stores::Element, N>...>;
  template <int N>
  using Reducers = Tuple<Vec<typename Stores::Reducer, N>...>;

  // `split` tells which part of K the products cover, if K is split.
  CK_DEVICE Epilogue(const Problem& problem, i64 batch, int split = 0)
      : problem_(problem), batch_(batch) {
    if constexpr (operand_count > 0) {
      static_for<operand_count>(
          [&](auto i) { get<i.value>(operands) = problem.operand(i, batch); });
    }
    static_for<result_count>([&](auto i) {
      get<i.value>(results) = problem.result(i, batch);
      if constexpr (!is_mapped<typename StoreAt<i.value>::Matrix>) {
        get<i.value>(results).offset += i64{split} * problem.split_stride;
      }
    });
  }

  // Calls `body(Index<I>{})` for each result I that is reduced over `axis`.
  template <Over axis, class Body>
  static CK_DEVICE void for_each_result(const Body& body) {
    static_for<result_count>([&](auto i) {
      if constexpr (StoreAt<i.value>::reduces == axis) body(i);
    });
  }

  // `source(Index<length>{}, which, column)` gives an aligned run of one accumulator's row. Columns
  // may be counted from any multiple of the partners' periods.
  template <int N, class Column, class Source>
  static CK_DEVICE Products<N> collect(Column column, const Source& source) {
    Products<N> products;
    CK_UNROLL
    for (int which = 0; which < Problem::accumulators; ++which) {
      products[which] = source(Index<N>{}, which, column);
    }
    static_for<partner_count>([&](auto i) {
      using Other = PartnerAt<i.value>;
      auto& values = products[Problem::accumulators + i];
      if constexpr (N % Other::period == 0) {
        CK_UNROLL
        for (int j = 0; j < N; ++j) values[j] = products[Other::which][Other::column(j)];
      } else {
        constexpr int steps = N | Other::shift | Other::period, length = steps & -steps;
        Vec<Vec<typename Problem::Accumulator, length>, N / length> runs;
        CK_UNROLL
        for (int j = 0; j < N / length; ++j) {
          const Column from = Other::column(column + j * length);
          runs[j] = source(Index<length>{}, Other::which, from);
        }
        values = join(runs);
      }
    });
    return products;
  }

  // The row of the operands and results that a row of the product stands for. It is -1 for some
  // rows that a convolution computes only to keep its tiles regular.
  CK_DEVICE i64 stored_row(i64 row) const {
    if constexpr (moves_rows<Problem>) return problem_.stored_row(batch_, row);
    return row;
  }

  template <int N>
  CK_DEVICE Inputs<N> read(i64 row, i64 column, int count = N) const {
    Inputs<N> inputs;
    if (!move_to_stored(row)) count = 0;
    static_for<operand_count>([&](auto i) {
      get<i.value>(inputs) = read_run<N>(get<i.value>(operands), row, column, count);
    });
    return inputs;
  }

  // The results as they are stored; for a reduced one, its terms. The run may lie beyond the edge.
  template <int N>
  CK_DEVICE Outputs<N> apply(i64 row, i64 column, const Products<N>& products,
                             const Inputs<N>& inputs) const {
    const bool is_stored = move_to_stored(row);
    Outputs<N> outputs =
        apply<N>(row, column, products, inputs, typename detail::CountTo<product_count>::Type{},
                 typename detail::CountTo<operand_count>::Type{},
                 typename detail::CountTo<result_count>::Type{});
    if constexpr (moves_rows<Problem>) {
      for_each_result<Over::rows>([&](auto i) {
        if (!is_stored) get<i.value>(outputs) = results_of(Vec<ReducerAt<i.value>, N>{});
      });
    }
    return outputs;
  }

  // Stores all results but the reduced ones.
  template <int N>
  CK_DEVICE void write(i64 row, i64 column, const Outputs<N>& outputs, int count = N) const {
    for_each_result<Over::nothing>(
        [&](auto i) { write_result<i.value>(row, column, get<i.value>(outputs), count); });
  }

  // Stores result I alone. Along an axis over which it is reduced, the position counts tiles.
  template <int I, class T, int N>
  CK_DEVICE void write_result(i64 row, i64 column, const Vec<T, N>& values, int count = N) const {
    const auto& matrix = get<I>(results);
    if (StoreAt<I>::reduces == Over::nothing && !move_to_stored(row)) return;
    if constexpr (is_mapped<typename StoreAt<I>::Matrix>) {
      write_run(matrix, row, column, values, count);
    } else if constexpr (Problem::atomic) {
      const i64 index = matrix.index(row, column);
      CK_UNROLL
      for (int i = 0; i < N; ++i) {
        if (i < count) atomic_add(matrix.address(index + i), values[i]);
      }
    } else {
      matrix.write(matrix.index(row, column), values, count);
    }
  }

  // Stores one partial result of reduced result I.
  template <int I, class Reducer>
  CK_DEVICE void write_partial(i64 row, i64 column, const Reducer& reducer) const {
    write_result<I>(row, column, results_of(Vec<Reducer, 1>{{reducer}}));
  }

  Tuple<Operands...> operands;
  Tuple<typename Stores::Matrix...> results;

 private:
  template <int I>
  using ReducerAt = typename StoreAt<I>::Reducer;

  // Returns whether the row is stored. One that is not becomes row 0.
  CK_DEVICE bool move_to_stored(i64& row) const {
    if constexpr (!moves_rows<Problem>) return true;
    const i64 stored = stored_row(row);
    row = max(stored, i64{0});
    return stored >= 0;
  }

  template <int N, int... Ps, int... Is, int... Os>
  CK_DEVICE Outputs<N> apply(i64 row, i64 column, const Products<N>& products,
                             const Inputs<N>& inputs, detail::Indices<Ps...>,
                             detail::Indices<Is...>, detail::Indices<Os...>) const {
    Tuple<Vec<typename Stores::Value, N>...> values;
    CK_UNROLL
    for (int i = 0; i < N; ++i) {
      if constexpr (detail::FunctionOf<Problem>::is_positional) {
        problem_.apply_at(batch_, row, column | i, products[Ps][i]..., get<Is>(inputs)[i]...,
                          get<Os>(values)[i]...);
      } else {
        Problem::apply(products[Ps][i]..., get<Is>(inputs)[i]..., get<Os>(values)[i]...);
      }
    }
    Outputs<N> outputs;
    ((get<Os>(outputs) = Stores::round(get<Os>(values))), ...);
    return outputs;
  }

  const Problem& problem_;
  const i64 batch_;
};

}  // namespace ck
