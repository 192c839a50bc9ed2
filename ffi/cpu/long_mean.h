// The mean down a column. A task adds far more values in a row than a GPU's thread does, and every
// normalized value inherits the mean's error, so this one also sums what each addition rounds off.

#pragma once

#include "kernels/rows/reducers.h"

namespace ck::cpu {

template <class T>
struct LongMean {
  T total = 0;
  T lost = 0;
  T count = 0;

  CK_DEVICE void add(T x, int seen) {
    const T sum = total + x;
    lost += x - (sum - total);
    total = sum;
    count = seen;
  }
  CK_DEVICE T result() const {
    return (math::is_finite(lost) ? total + lost : total) / math::maximum(count, T{1});
  }
};

// The reducer that the CPU uses down a column in place of `Reducer`.
template <class Reducer>
struct DownColumn {
  using Type = Reducer;
};
template <class T>
struct DownColumn<rows::Mean<T>> {
  using Type = LongMean<T>;
};

}  // namespace ck::cpu
