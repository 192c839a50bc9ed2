// What every GEMM main loop does with its accumulators: read the epilogue's operands, apply the
// fused function, round once and store. It works on runs of N columns of one row.
//
// `_plan/gemm/members.py` generates the members of `Problem` that are used here.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/matrix.h"

namespace ck {

template <class... Ts>
struct List {};

enum class StoreKind { convert, saturate, sum };

// One result: where it goes, the type in which the function gives it, and how it gets there.
// The matrix of a `sum` holds one row of unrounded partial sums for each tile of rows.
template <class Target, class Computed, StoreKind store_kind>
struct Store {
  using Matrix = Target;
  using Value = Computed;
  using Element = typename Target::Element;
  static constexpr StoreKind kind = store_kind;

  template <int N>
  static CK_DEVICE Vec<Element, N> round(const Vec<Value, N>& values) {
    if constexpr (kind == StoreKind::saturate) {
      return saturate<Element>(values);
    } else {
      return convert<Element>(values);
    }
  }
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

template <int I, class... Ts>
struct Nth;
template <int I, class T, class... Rest>
struct Nth<I, T, Rest...> : Nth<I - 1, Rest...> {};
template <class T, class... Rest>
struct Nth<0, T, Rest...> {
  using Type = T;
};

}  // namespace detail

template <class Problem, class = typename Problem::Operands, class = typename Problem::Stores>
class Epilogue;

// In all methods `column` is a multiple of N, and only the first `count` columns of the run are
// touched: pass `count_before<N>(column, problem.n)` at the right edge and 0 below the last row.
template <class Problem, class... Operands, class... Stores>
class Epilogue<Problem, List<Operands...>, List<Stores...>> {
 public:
  static constexpr int operand_count = sizeof...(Operands);
  static constexpr int result_count = sizeof...(Stores);
  static constexpr bool has_sums = ((Stores::kind == StoreKind::sum) || ...);

  template <int I>
  using OperandAt = typename detail::Nth<I, Operands...>::Type;
  template <int I>
  using StoreAt = typename detail::Nth<I, Stores...>::Type;

  template <int N>
  using Products = Vec<Vec<typename Problem::Accumulator, N>, Problem::accumulators>;
  template <int N>
  using Inputs = Tuple<Vec<typename Operands::Element, N>...>;
  template <int N>
  using Outputs = Tuple<Vec<typename Stores::Element, N>...>;

  // `split` tells which part of K the products cover, if K is split.
  CK_DEVICE Epilogue(const Problem& problem, i64 batch, int split = 0) {
    if constexpr (operand_count > 0) {
      static_for<operand_count>(
          [&](auto i) { get<i.value>(operands) = problem.operand(i, batch); });
    }
    static_for<result_count>([&](auto i) {
      get<i.value>(results) = problem.result(i, batch);
      get<i.value>(results).offset += i64{split} * problem.split_stride;
    });
  }

  template <int N>
  CK_DEVICE Inputs<N> read(i64 row, i64 column, int count = N) const {
    Inputs<N> inputs;
    static_for<operand_count>([&](auto i) {
      const auto& matrix = get<i.value>(operands);
      get<i.value>(inputs) = matrix.template read<N>(matrix.index(row, column), count);
    });
    return inputs;
  }

  // The results as they are stored; for a sum, its terms.
  template <int N>
  static CK_DEVICE Outputs<N> apply(const Products<N>& products, const Inputs<N>& inputs) {
    return apply<N>(products, inputs, typename detail::CountTo<Problem::accumulators>::Type{},
                    typename detail::CountTo<operand_count>::Type{},
                    typename detail::CountTo<result_count>::Type{});
  }

  // Stores all results but the sums.
  template <int N>
  CK_DEVICE void write(i64 row, i64 column, const Outputs<N>& outputs, int count = N) const {
    static_for<result_count>([&](auto i) {
      if constexpr (StoreAt<i.value>::kind != StoreKind::sum) {
        write_result<i.value>(row, column, get<i.value>(outputs), count);
      }
    });
  }

  // Stores result I alone. For a sum, `row` counts tiles of rows and `values` are their totals.
  template <int I, class T, int N>
  CK_DEVICE void write_result(i64 row, i64 column, const Vec<T, N>& values, int count = N) const {
    const auto& matrix = get<I>(results);
    const i64 index = matrix.index(row, column);
    if constexpr (Problem::atomic) {
      CK_UNROLL
      for (int i = 0; i < N; ++i) {
        if (i < count) atomic_add(matrix.address(index + i), values[i]);
      }
    } else {
      matrix.write(index, values, count);
    }
  }

  // All three steps, for an epilogue without sums.
  template <int N>
  CK_DEVICE void finish(i64 row, i64 column, const Products<N>& products, int count = N) const {
    write<N>(row, column, apply<N>(products, read<N>(row, column, count)), count);
  }

  Tuple<Operands...> operands;
  Tuple<typename Stores::Matrix...> results;

 private:
  template <int N, int... Ps, int... Is, int... Os>
  static CK_DEVICE Outputs<N> apply(const Products<N>& products, const Inputs<N>& inputs,
                                    detail::Indices<Ps...>, detail::Indices<Is...>,
                                    detail::Indices<Os...>) {
    Tuple<Vec<typename Stores::Value, N>...> values;
    CK_UNROLL
    for (int i = 0; i < N; ++i) {
      Problem::apply(products[Ps][i]..., get<Is>(inputs)[i]..., get<Os>(values)[i]...);
    }
    Outputs<N> outputs;
    ((get<Os>(outputs) = Stores::round(get<Os>(values))), ...);
    return outputs;
  }
};

}  // namespace ck
