// Running reductions. Each starts empty, takes values one by one, and merges with another.
//
// `add` is told how many values it has `seen`, this one included. All of a thread's columns share
// that number, so it is counted, and inverted, only once.

#pragma once

#include "arch/device.h"

namespace ck::rows {

template <class T>
struct Sum {
  T total = 0;

  CK_DEVICE void add(T x, int = 0) { total += x; }
  CK_DEVICE void merge(const Sum& other) { add(other.total); }
  CK_DEVICE T result() const { return total; }
};

template <class T>
struct Max {
  T largest = -infinity<T>();

  CK_DEVICE void add(T x, int = 0) { largest = math::maximum(largest, x); }
  CK_DEVICE void merge(const Max& other) { add(other.largest); }
  CK_DEVICE T result() const { return largest; }
};

template <class T>
struct Min {
  T smallest = infinity<T>();

  CK_DEVICE void add(T x, int = 0) { smallest = math::minimum(smallest, x); }
  CK_DEVICE void merge(const Min& other) { add(other.smallest); }
  CK_DEVICE T result() const { return smallest; }
};

// The sum of `exp(x - base())`, in one pass: it is scaled down whenever the maximum grows.
template <class T>
struct SumExp {
  T largest = -infinity<T>();
  T total = 1;  // so that `{x}` has taken `x`. Beside -inf it weighs nothing

  CK_DEVICE void add(T x, int = 0) { merge({x}); }
  // Takes the first `count` of `values`, with one scaling for all.
  template <int N>
  CK_DEVICE void add(const Vec<T, N>& values, int count) {
    const T before = largest;
    CK_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < count) largest = math::maximum(largest, values[i]);
    }
    total *= weight(before);
    CK_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < count) total += weight(values[i]);
    }
  }
  CK_DEVICE void merge(const SumExp& other) {
    const T before = largest;
    largest = math::maximum(largest, other.largest);
    total = total * weight(before) + other.total * weight(other.largest);
  }
  CK_DEVICE T result() const { return total; }

 private:
  CK_DEVICE T base() const { return math::is_finite(largest) ? largest : T{0}; }
  // Without the minimum, a compiler would fuse a last product of `x` into the subtraction, and
  // leave the largest value its rounding error, which overflows in a tile that is masked by -1e30.
  CK_DEVICE T weight(T x) const {
    return math::exp2((math::minimum(x, largest) - base()) * math::log2_e<T>);
  }
};

template <class T>
struct Count {
  T count = 0;

  CK_DEVICE void add(T, int seen) { count = seen; }
  CK_DEVICE void merge(const Count& other) { count += other.count; }
  CK_DEVICE T result() const { return count; }
};

template <class T>
struct Mean {
  T total = 0;
  T count = 0;

  CK_DEVICE void add(T x, int seen) {
    total += x;
    count = seen;
  }
  CK_DEVICE void merge(const Mean& other) {
    total += other.total;
    count += other.count;
  }
  CK_DEVICE void shift(T distance) { total += count * distance; }
  CK_DEVICE T result() const { return total / math::maximum(count, T{1}); }
};

// Welford's update and Chan's merge: neither subtracts two large sums.
template <class T>
struct Variance {
  T mean = 0;
  T squares = 0;  // of the distances from `mean`
  T count = 0;

  CK_DEVICE void add(T x, int seen) {
    count = seen;
    const T distance = x - mean;
    mean += distance * (1 / count);
    squares += distance * (x - mean);
  }
  CK_DEVICE void merge(const Variance& other) {
    const T distance = other.mean - mean;
    const T share = math::div(other.count, math::maximum(count + other.count, T{1}));
    mean += distance * share;
    squares += other.squares + (distance * count) * (distance * share);
    count += other.count;
  }
  CK_DEVICE void shift(T distance) { mean += distance; }
  CK_DEVICE T result() const { return math::div(squares, math::maximum(count, T{1})); }
};

// The first value, or 0 if that is not finite. A reducer only ever merges those of later rows.
template <class T>
struct Pivot {
  T first = 0;

  CK_DEVICE void add(T x, int seen) { first = seen == 1 && math::is_finite(x) ? x : first; }
  CK_DEVICE void merge(const Pivot&) {}
  CK_DEVICE T result() const { return first; }
};

// Reduces each value's distance from the first. Those distances are exact where the values lie
// close together, and a running sum or mean of the values themselves would round their differences
// away.
template <class Reducer>
struct Pivoted {
  using T = decltype(Reducer{}.result());

  Pivot<T> pivot;
  Reducer distances;

  CK_DEVICE void add(T x, int seen) {
    pivot.add(x, seen);
    distances.add(x - pivot.first, seen);
  }
  CK_DEVICE void merge(Pivoted other) {
    other.distances.shift(other.pivot.first - pivot.first);
    distances.merge(other.distances);
  }
  CK_DEVICE T result() const { return distances.result(); }
};

}  // namespace ck::rows
