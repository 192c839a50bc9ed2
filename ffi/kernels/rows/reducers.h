// Running reductions. Each starts empty, takes values one by one, and merges with another.

#pragma once

#include "arch/device.h"

namespace ck::rows {

template <class T>
struct Sum {
  T total = 0;

  CK_DEVICE void add(T x) { total += x; }
  CK_DEVICE void merge(const Sum& other) { add(other.total); }
  CK_DEVICE T result() const { return total; }
};

template <class T>
CK_DEVICE T infinity() {
  return static_cast<T>(bit_cast<f32>(0x7f800000));
}

template <class T>
struct Max {
  T largest = -infinity<T>();

  CK_DEVICE void add(T x) { largest = math::maximum(largest, x); }
  CK_DEVICE void merge(const Max& other) { add(other.largest); }
  CK_DEVICE T result() const { return largest; }
};

template <class T>
struct Min {
  T smallest = infinity<T>();

  CK_DEVICE void add(T x) { smallest = math::minimum(smallest, x); }
  CK_DEVICE void merge(const Min& other) { add(other.smallest); }
  CK_DEVICE T result() const { return smallest; }
};

// The next two serve where a row is read only once. Neighbouring columns count alike, so the
// compiler keeps one count, and one reciprocal, for all of a thread's.

template <class T>
struct Mean {
  T total = 0;
  T count = 0;

  CK_DEVICE void add(T x) { merge({x, 1}); }
  CK_DEVICE void merge(const Mean& other) {
    total += other.total;
    count += other.count;
  }
  CK_DEVICE T result() const { return total / math::maximum(count, T{1}); }
};

// Welford's update and Chan's merge: neither subtracts two large sums.
template <class T>
struct Variance {
  T mean = 0;
  T squares = 0;  // of the distances from `mean`
  T count = 0;

  CK_DEVICE void add(T x) {
    count += 1;
    const T distance = x - mean;
    mean += distance * math::div(T{1}, count);
    squares += distance * (x - mean);
  }
  CK_DEVICE void merge(const Variance& other) {
    const T distance = other.mean - mean;
    const T share = math::div(other.count, math::maximum(count + other.count, T{1}));
    mean += distance * share;
    squares += other.squares + (distance * count) * (distance * share);
    count += other.count;
  }
  CK_DEVICE T result() const { return squares / math::maximum(count, T{1}); }
};

}  // namespace ck::rows
