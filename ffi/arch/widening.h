// Widens quantized values to pairs of f16 or bf16, exactly. For most types, bit operations do that
// several times faster than conversion instructions.

#pragma once

#include "arch/packed.h"

namespace ck {

// Value `i` of the word `first` and value `j` of `second`, as they are stored. The positions must
// be known at compile time.
template <class T>
struct StoredPair {
  u32 first;
  int i;
  u32 second;
  int j;
  bool lie_in_halves = false;  // of one word, each at the same place

  CK_DEVICE u32 halves() const {
    return lie_in_halves ? first >> i * bits_of<T> : pair_up<bits_of<T>>(first, i, second, j);
  }
};

// Whether `widen_pair` supports these types.
template <class To, class From>
constexpr bool widens_in_pairs =
    is_one_of<To, f16, bf16> &&
    (is_small_integer<From> || is_fp8<From> || is_one_of<From, e2m1, To> ||
     (is_same<From, e8m0> && is_same<To, bf16>));

namespace detail {

// A word with `value` in both halves, as a T. T must hold it exactly.
template <class T>
constexpr u32 both_halves(int value) {
  if (value == 0) return 0;
  const u32 magnitude = value < 0 ? -value : value;
  int exponent = 0;
  while (magnitude >> (exponent + 1)) ++exponent;
  const u32 significand = magnitude << Format<T>::mantissa >> exponent;
  const u32 bits = (u32(exponent + Format<T>::bias - 1) << Format<T>::mantissa) + significand;
  return (bits | (value < 0 ? 0x8000 : 0)) * 0x10001;
}

// An integer's bits go into the fraction of the power of two whose last place is worth 1.
template <class To, class From>
struct Biased {
  static constexpr int power = 1 << Format<To>::mantissa, top = 1 << (bits_of<From> - 1);
  static constexpr bool fits = top < power;

  // What `widen` adds to each value.
  static constexpr int bias = (fits ? power : -top) + (is_signed<From> ? top : 0);

  static CK_DEVICE u32 widen(u32 halves) {
    constexpr u32 anchor = both_halves<To>(power) & 0xFFFF;
    if constexpr (fits) {
      return mask_halves<2 * top - 1, anchor | (is_signed<From> ? top : 0)>(halves);
    } else {
      // The fraction holds only 7 bits. The sign, worth -128, doubles the power that is taken away.
      constexpr u32 taken = anchor | (is_signed<From> ? 0 : top);
      return subtract_halves<To>(mask_halves<top - 1, anchor>(halves),
                                 mask_halves<top, taken>(halves));
    }
  }
};

template <class To, int amount>
CK_DEVICE u32 lowered(u32 pair) {
  constexpr u32 amounts = both_halves<To>(amount);
  if constexpr (amount != 0) pair = subtract_halves<To>(pair, amounts);
  return pair;
}

// The sign goes to the sign, and the rest to the exponent's last two bits and the fraction's first.
// Subnormals then match, so each value is too small by the difference of the two formats' biases.
template <class To>
CK_DEVICE u32 place_float4(StoredPair<e2m1> pair) {
  if (pair.i % 2 != pair.j % 2) {
    (pair.i % 2 ? pair.second : pair.first) <<= 4;
    pair.i |= 1;
  }
  // Each half is its byte twice, so the two values of a byte share the first steps.
  const u32 bytes = pair_up<8>(pair.first, pair.i / 2, pair.second, pair.j / 2);
  const int up = pair.i % 2 ? 0 : 4;
  if constexpr (is_same<To, bf16>) {
    if (pair.lie_in_halves) {  // then shifts put the byte in both places
      const u32 word = pair.first, is_high = pair.i / 2;
      const u32 both =
          merge_halves<0x01DC>(is_high ? word >> 6 : word << 2, is_high ? word : word << 8);
      return mask_halves<0x81C0, 0>(both << up);
    }
    return mask_halves<0x81C0, 0>(merge_halves<0x01DC>(bytes << 2, bytes) << up);
  } else {
    return mask_halves<0x8E00, 0>(merge_halves<0x0E00>(bytes << (up + 5), bytes << up));
  }
}

template <class To>
CK_DEVICE u32 widen_float4(StoredPair<e2m1> pair) {
  if constexpr (is_amd && is_same<To, bf16>) {  // which has no arithmetic there
    return pack_exactly<bf16>(unpack_halves<f16>(widen_float4<f16>(pair)));
  } else {
    constexpr u32 correction = u32(2 * Format<To>::bias - 1) << Format<To>::mantissa;
    return multiply_halves<To>(place_float4<To>(pair), correction * 0x10001);
  }
}

// e8m0 to bf16, as 1.5 x - 0.5 x. Where the exponent's bits alone would read as 0 or infinity, the
// fraction's bit of 1.5 x remains, and makes the 2^-127 or NaN that e8m0 has there.
CK_DEVICE u32 widen_exponents(u32 halves) {
  constexpr u32 minus_half = 0xBF00BF00;
  return multiply_halves<bf16>(mask_halves<0x7F80, 0>(halves << 7), minus_half,
                               mask_halves<0x7F80, 0x40>(halves << 7));
}

}  // namespace detail

template <class To, class From>
CK_DEVICE u32 widen_pair(StoredPair<From> pair) {
  static_assert(widens_in_pairs<To, From>);
  if constexpr (is_same<From, To>) {
    return pair.halves();
  } else if constexpr (is_same<From, e2m1>) {
    return detail::widen_float4<To>(pair);
  } else if constexpr (is_fp8<From>) {
    const u32 bytes = permute_bytes(pair.first, pair.second, pair.i + 0x10 * (4 + pair.j));
    const auto values = convert<f32>(bit_cast<Vec<From, 4>>(bytes));
    return pack_exactly<To>({values[0], values[1]});
  } else if constexpr (is_same<From, e8m0>) {
    return detail::widen_exponents(pair.halves());
  } else {
    using Biased = detail::Biased<To, From>;
    return detail::lowered<To, Biased::bias>(Biased::widen(pair.halves()));
  }
}

// Takes zero points of type `Zero` from integers `From`. In bf16, no difference may exceed 256.
template <class To, class From, class Zero>
class ZeroPoints {
  using Values = detail::Biased<To, From>;
  using Zeros = detail::Biased<To, Zero>;
  // If To holds every zero point plus the values' bias, one subtraction takes both away.
  static constexpr bool joins_bias = i64{detail::highest<Zero>} + Values::bias <= 2 * Values::power;

 public:
  // A pair of To, which serves any number of pairs of values. Its halves are independent.
  static CK_DEVICE u32 prepare(StoredPair<Zero> zeros) {
    constexpr int excess = Zeros::bias - (joins_bias ? Values::bias : 0);
    return detail::lowered<To, excess>(Zeros::widen(zeros.halves()));
  }

  static CK_DEVICE u32 subtract(StoredPair<From> values, u32 prepared) {
    constexpr int excess = joins_bias ? 0 : Values::bias;
    return subtract_halves<To>(detail::lowered<To, excess>(Values::widen(values.halves())),
                               prepared);
  }
};

// Widens integers less their zero points, too small by `factor`. A byte in the low bits of a half
// is a subnormal, or just above, in proportion to its value. So neither half of it needs a shift,
// and one multiply-add scales it as far up as `To` can, and takes the zero point away.
template <class To, class From>
class ShrunkIntegers {
  static constexpr int mantissa = Format<To>::mantissa;

  // What makes each value of T positive.
  template <class T>
  static constexpr int bias = is_signed<T> ? 1 << (bits_of<T> - 1) : 0;

  static constexpr u32 shrunk(int value) {
    return value ? detail::both_halves<To>(value) - ((mantissa - 1) << mantissa) * 0x10001 : 0;
  }

  // The pair plus its bias, shrunk, negated if `sign` is set, plus `offsets`. An odd `i` of 4 bits
  // needs an odd `j`.
  template <class T>
  static CK_DEVICE u32 widen(StoredPair<T> pair, u32 sign, u32 offsets) {
    constexpr u32 largest = 2 * Format<To>::bias << mantissa, flip = bias<T>;
    u32 halves, powers = (sign | largest) * 0x10001;
    if constexpr (bits_of<T> == 8) {
      halves = mask_halves<0xFF, flip>(pair.halves());
    } else {
      const bool is_high[] = {pair.i % 2 == 1, pair.j % 2 == 1};
      const int i = pair.i / 2, j = pair.j / 2;
      powers -= (is_high[0] + is_high[1] * 0x10000) * (4 << mantissa);
      if (is_high[0] == is_high[1]) {
        const u32 bytes =
            pair.lie_in_halves ? pair.first >> 8 * i : pair_up<8>(pair.first, i, pair.second, j);
        halves = is_high[0] ? mask_halves<0xF0, flip << 4>(bytes) : mask_halves<0x0F, flip>(bytes);
      } else {
        const u32 low = mask_halves<0x0F0F, flip * 0x101>(pair.first);
        const u32 high = mask_halves<0xF0F0, flip * 0x1010>(pair.second);
        halves = spread_bytes(low, i, high, j);
        powers = in_register(powers);
      }
    }
    return multiply_halves<To>(halves, powers, offsets);
  }

 public:
  static constexpr f32 factor = 1 << (mantissa - 1);

  // A pair of To, which serves any number of pairs of values. Its halves are independent.
  template <class Zero>
  static CK_DEVICE u32 prepare(StoredPair<Zero> zeros) {
    constexpr u32 offsets = shrunk(bias<Zero> - bias<From>);
    return widen(zeros, 0x8000, offsets);
  }

  static constexpr u32 no_zeros = shrunk(-bias<From>);
  static CK_DEVICE u32 subtract(StoredPair<From> values, u32 prepared = no_zeros) {
    return widen(values, 0, prepared);
  }
};

// Multiplies float4 by scales of at most 1, to bf16. Those fit into the power of two that widening
// multiplies by, and so cost nothing.
struct SmallScales {
  static CK_DEVICE u32 prepare(StoredPair<e8m0> scales) {
    return (mask_halves<0xFF, 0>(scales.halves()) + 126 * 0x10001) << 7;
  }

  // From a pair of bf16.
  static CK_DEVICE u32 prepare(u32 scales) { return multiply_halves<bf16>(scales, 0x7E807E80); }

  static CK_DEVICE u32 multiply(StoredPair<e2m1> values, u32 prepared) {
    return multiply_halves<bf16>(detail::place_float4<bf16>(values), prepared);
  }
};

}  // namespace ck
