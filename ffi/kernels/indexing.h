// Integer arithmetic for taking a flat index apart into coordinates.

#pragma once

#include "arch/types.h"

namespace ck {

// A positive size with its reciprocal, since dividing by a run-time value takes 20 instructions.
template <class Int>
struct Divisor {
  Int value;
  i64 reciprocal;  // a multiplier in the low 32 bits, and above them a shift

  CK_DEVICE constexpr operator Int() const { return value; }

  // n / value, for n >= 0.
  CK_DEVICE constexpr Int divide(Int n) const {
    if constexpr (sizeof(Int) == 8) return n / value;
    return Int(u64(u32(n)) * u32(reciprocal) >> (reciprocal >> 32));
  }
};

// Removes the fastest coordinate from a flat index, and returns it.
template <class Int>
CK_DEVICE Int take_digit(Int& index, Divisor<Int> radix) {
  const Int rest = radix.divide(index), digit = index - rest * radix.value;
  index = rest;
  return digit;
}

template <class Int>
CK_DEVICE Int take_digit(Int& index, Int constant_radix) {
  const Int digit = index % constant_radix;
  index /= constant_radix;
  return digit;
}

template <class Int>
CK_DEVICE constexpr bool is_within(Int index, Int size) {
  return index >= 0 && index < size;
}

CK_DEVICE constexpr int floor_div(int n, int divisor) { return n / divisor - (n % divisor < 0); }

}  // namespace ck
