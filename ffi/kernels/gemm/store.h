// How a result of a GEMM's epilogue is stored: rounded, or reduced over rows or columns.

#pragma once

#include "arch/device.h"
#include "kernels/rows/reducers.h"

namespace ck {

enum class StoreKind { convert, saturate };
enum class Over { nothing, rows, columns };

// Where a result goes, and the type in which the fused function gives it.
template <class Target, class Computed, StoreKind kind>
struct Store {
  using Matrix = Target;
  using Value = Computed;
  using Element = typename Target::Element;
  struct Reducer {};
  static constexpr Over reduces = Over::nothing;

  template <int N>
  static CK_DEVICE Vec<Element, N> round(const Vec<Value, N>& values) {
    if constexpr (kind == StoreKind::saturate) {
      return saturate<Element>(values);
    } else {
      return convert<Element>(values);
    }
  }
};

// Its matrix holds unrounded partial results, a row or a column of them for each tile, which a
// further launch reduces. Reducers travel between threads whole, so one may hold several values.
// `Reducer{x}` has taken just `x`.
template <class Target, class Computed, template <class> class Reduction, Over axis>
struct ReducingStore : Store<Target, Computed, StoreKind::convert> {
  using Reducer = Reduction<typename Target::Element>;
  static constexpr Over reduces = axis;
};

// Gives each of `reducers` the value at its own position.
template <class Reducer, class T, int N>
CK_DEVICE void add_each(Vec<Reducer, N>& reducers, const Vec<T, N>& values) {
  CK_UNROLL
  for (int i = 0; i < N; ++i) reducers[i].add(values[i]);
}

// Gives `reducer` the first `count` of `values`.
template <class Reducer, class T, int N>
CK_DEVICE void add_all(Reducer& reducer, const Vec<T, N>& values, int count = N) {
  CK_UNROLL
  for (int i = 0; i < N; ++i) {
    if (i < count) reducer.add(values[i]);
  }
}

template <class T, int N>
CK_DEVICE void add_all(rows::SumExp<T>& reducer, const Vec<T, N>& values, int count = N) {
  reducer.add(values, count);
}

template <class Reducer, int N>
CK_DEVICE auto results_of(const Vec<Reducer, N>& reducers) {
  Vec<decltype(reducers[0].result()), N> results;
  CK_UNROLL
  for (int i = 0; i < N; ++i) results[i] = reducers[i].result();
  return results;
}

}  // namespace ck
