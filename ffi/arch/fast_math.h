// The f32 functions that activations are made of. An epilogue's cost is its instruction count, so
// these are short and branch-free, yet good to a few ulp of the result, in the tails too. A result
// below the smallest normal f32 may be flushed to 0, as XLA's are. Polynomials are minimax fits of
// the relative error.

#pragma once

#include "arch/scalar.h"

namespace ck::math {

template <class T>
constexpr T log2_e = T(1.4426950408889634);
constexpr f32 ln_2 = 0.693147181f;

namespace detail {

using native::fma;

constexpr f32 ln_2_remainder = -1.90465430e-9f;  // what `ln_2` lacks

// c0 + c1 x + c2 x^2 + ...
template <class... Higher>
CK_DEVICE f32 polynomial(f32 x, f32 c0, Higher... higher) {
  if constexpr (sizeof...(Higher) == 0) {
    return c0;
  } else {
    return fma(polynomial(x, higher...), x, c0);
  }
}

// log(x), given also f = x - 1 and x + 1 with no cancellation. Near 1, where the hardware's
// logarithm has only an absolute bound, this is 2 atanh(z) for z = f / (x + 1). Writing its first
// term as f - z f keeps the error of z out of the leading digits.
CK_DEVICE f32 logarithm(f32 x, f32 f, f32 x_plus_1) {
  const f32 z = f * native::reciprocal(x_plus_1), s = z * z;
  const f32 series = polynomial(s, 0.6666641f, 0.40021837f, 0.27995718f, 0.28046116f);
  const f32 near_one = fma(-z, fma(-s, series, f), f);
  const f32 binary = native::log2(x);
  return CK_BUILTIN(fabsf)(binary) < 1.0f ? near_one : binary * ln_2;
}

}  // namespace detail

CK_DEVICE f32 exp(f32 x) {
  using namespace detail;
  // e^x = 2^t e^d, where d is what rounding t lost: up to 64 ulp of the result if it were dropped.
  const f32 t = x * log2_e<f32>;
  const f32 d = fma(t, -ln_2_remainder, fma(t, -ln_2, x));
  return native::exp2(t) * native::at_least(1.0f + d, 0.5f);  // d is NaN where t is infinite
}

CK_DEVICE f32 expm1(f32 x) {
  const f32 series = detail::polynomial(x, 1.0f, 0.5000003f, 0.16666655f, 0.04166167f, 0.008333902f,
                                        0.0014098439f, 0.00019897713f);
  const f32 large = exp(x) - 1.0f;
  return CK_BUILTIN(fabsf)(x) < 0.7f ? x * series : large;
}

CK_DEVICE f32 log(f32 x) { return detail::logarithm(x, x - 1.0f, x + 1.0f); }
CK_DEVICE f32 log1p(f32 x) { return detail::logarithm(x + 1.0f, x, x + 2.0f); }

CK_DEVICE f32 logistic(f32 x) {
  using namespace detail;
  // As in `exp`, but with log2(e) rounded down, so that d is positive where it matters: at x < 0.
  // A clamp to [0, 1], which a GPU's fma does for free, then takes care of the infinities.
  const f32 t = x * -0x1.715474p0f;
  const f32 d = native::clamp_to_unit(fma(t, -ln_2, -x));
  // The term of `ln_2_remainder` grows with x as d does, and comes to 3% of it.
  return native::reciprocal(fma(native::exp2(t), fma(d, 1.03f, 1.0f), 1.0f));
}

CK_DEVICE f32 tanh(f32 x) {
  using namespace detail;
  const f32 series = polynomial(x * x, 1.0f, -0.33332598f, 0.13313127f, -0.05221223f, 0.0156132f);
  const f32 large =
      fma(native::reciprocal(native::exp2(x * (2 * log2_e<f32>)) + 1.0f), -2.0f, 1.0f);
  return CK_BUILTIN(fabsf)(x) < 0.6f ? x * series : large;
}

CK_DEVICE f32 erf(f32 x) {
  using namespace detail;
  const f32 a = CK_BUILTIN(fabsf)(x);
  const f32 series = polynomial(x * x, 1.1283791f, -0.3761224f, 0.112794094f, -0.026687842f,
                                0.0048886687f, -0.00055080705f);
  // Fitted up to 4, where erf rounds to 1. Beyond, it keeps falling.
  const f32 log2_erfc = polynomial(a, -0.0037786202f, -1.6123868f, -0.9438687f, -0.128111f,
                                   0.021397837f, -0.001669514f);
  const f32 large = CK_BUILTIN(copysignf)(1.0f - native::exp2(log2_erfc), x);
  return a < 1.0f ? x * series : large;
}

// Rounding x^2 costs up to 2 x^2 ulp, as much as an ulp of error in x itself does.
CK_DEVICE f32 erfc(f32 x) {
  using namespace detail;
  // erfc(|x|) e^(x^2) is smooth in q over the whole range, so that one polynomial covers it.
  const f32 q = native::reciprocal(fma(CK_BUILTIN(fabsf)(x), 0.4375f, 1.0f));
  const f32 scaled = q * polynomial(q, 0.24687222f, 0.2466156f, 0.2208801f, 0.2030109f,
                                    -0.00016848776f, 0.2817106f, -0.26632592f, 0.067405f);
  const f32 tail = scaled * native::exp2(x * x * -log2_e<f32>);
  return x < 0 ? 2.0f - tail : tail;
}

}  // namespace ck::math
