// What the rearrange kernels do to values: sum, average and round them.

#pragma once

#include "arch/convert.h"
#include "kernels/rearrange/geometry.h"

namespace ck::rearrange {

template <class Sum, class Element, int n>
CK_DEVICE void accumulate(Vec<Sum, n>& sums, Vec<Element, n> values) {
  const Vec<Sum, n> wide = convert<Sum>(values);
  CK_UNROLL
  for (int i = 0; i < n; ++i) sums[i] += wide[i];
}

// A pixel under no window has a sum of zero, and keeps it.
template <class Sum, class Int>
CK_DEVICE Sum average(Sum sum, Int coverage) {
  return sum / Sum(max(coverage, Int(1)));
}

// Takes one sum or a vector of them. Integers wrap, and floats of 8 bits saturate.
template <class Problem, class Sums>
CK_DEVICE auto rounded(Sums sums) {
  using Element = typename Problem::Element;
  if constexpr (sizeof(Element) == 1 && is_same<typename Problem::Sum, f32>) {
    return saturate<Element>(sums);
  } else {
    return convert<Element>(sums);
  }
}

// What each window gets of a pixel: its bits, or its share in the transpose of a mean.
template <class Problem, class Element, class Int>
CK_DEVICE Element share(Element value, const Geometry<Int>& geometry, Int z, Int y, Int x) {
  if constexpr (Problem::mean) {
    const auto wide = convert<typename Problem::Sum>(value);
    return rounded<Problem>(average(wide, geometry.coverage(z, y, x)));
  } else {
    return value;
  }
}

}  // namespace ck::rearrange
