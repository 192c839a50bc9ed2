// Vector registers on the CPU, for loops whose shape cannot be left to the compiler.

#pragma once

#include "arch/convert.h"
#include "arch/cpu.h"
#include "arch/cpu_runs.h"

namespace ck::simd {

template <class T>
constexpr int lanes = native::register_bytes / sizeof(T);

template <class T, int n>
struct VectorOf {
  typedef T Type __attribute__((vector_size(n * sizeof(T))));
};

template <class T, int n = lanes<T>>
using Vector = Conditional<n == 1, T, typename VectorOf<T, n>::Type>;

// Casts each of `n` values, between the language's own types.
template <class T, int n, class Values>
CK_DEVICE Vector<T, n> cast(Values values) {
  if constexpr (n == 1) {
    return static_cast<T>(values);
  } else {
    return __builtin_convertvector(values, Vector<T, n>);
  }
}

// `n` values from any address, each cast to T.
template <class T, int n = lanes<T>, class From>
CK_DEVICE Vector<T, n> load(const From* from) {
  Vector<T, n> values = {};
  if constexpr (is_same<From, T>) {
    __builtin_memcpy(&values, from, sizeof values);
  } else if constexpr (n == 1) {
    values = convert<T>(*from);
  } else if constexpr (is_one_of<From, i8, u8> && is_float<T>) {
    values = cast<T, n>(load<i32, n>(from));  // g++ needs the two steps
  } else if constexpr (is_one_of<From, f16, e8m0> || is_fp8<From>) {
    T wide[n];
    const int done = native::convert_prefix(from, wide, n);
    for (int i = done; i < n; ++i) wide[i] = convert<T>(from[i]);
    values = load<T, n>(wide);
  } else {
    CK_UNROLL
    for (int i = 0; i < n; ++i) values[i] = convert<T>(from[i]);
  }
  return values;
}

template <class T, class Values>
CK_DEVICE void store(T* to, Values values) {
  __builtin_memcpy(to, &values, sizeof values);
}

// The sum of the lanes, by halves.
template <class T, int n = lanes<T>>
CK_DEVICE T total(Vector<T, n> values) {
  if constexpr (n == 1) {
    return values;
  } else {
    Vector<T, n / 2> halves[2];
    __builtin_memcpy(halves, &values, sizeof values);
    return total<T, n / 2>(halves[0] + halves[1]);
  }
}

}  // namespace ck::simd
