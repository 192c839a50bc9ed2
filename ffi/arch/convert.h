// Casts between element types, of scalars and of whole vectors.
//
// `convert` is JAX's `astype`. `saturate` is `ck.saturate_cast`: it rounds to nearest even and
// clamps, infinities too. Either gives an int4 as an i8.

#pragma once

#include "arch/float_formats.h"
#include "arch/scalar.h"

namespace ck {
namespace detail {

template <class T>
constexpr u64 highest = ~u64{0} >> (64 - bits_of<T> + (is_signed<T> ? 1 : 0));
template <class T>
constexpr i64 lowest = is_signed<T> ? -static_cast<i64>(highest<T>) - 1 : 0;

template <class T>
CK_DEVICE auto largest_finite() {
  if constexpr (is_same<T, f64>) {
    return 0x1.fffffffffffffp1023;
  } else if constexpr (is_same<T, f32>) {
    return 0x1.fffffep127f;
  } else {
    return bit_cast<f32>(u32{Format<T>::largest_f32});
  }
}

// NaN stays.
template <class F>
CK_DEVICE F clamp_magnitude(F x, F bound) {
#if defined(CK_NVIDIA)
  if constexpr (is_same<F, f32>) return native::minimum(native::maximum(x, -bound), bound);
#endif
  return min(max(x, -bound), bound);
}

// A narrow float as an f32. Any other value stays as it is.
template <class T>
CK_DEVICE auto widen(T x) {
  if constexpr (native::converts<T>) {
    return f32{native::widen_pair<T>(x.bits)[0]};
  } else if constexpr (is_narrow_float<T> || is_same<T, e8m0>) {
    return portable::widen(x);
  } else {
    return x;
  }
}

// Whether `narrow_pair` can do the cast. No fp8 instruction overflows as `astype` does.
template <class T, bool saturating>
constexpr bool narrows_natively = native::converts<T> && (saturating || !is_fp8<T>);

template <class T, bool saturating>
CK_DEVICE u32 narrow_pair(f32 first, f32 second) {
  if constexpr (saturating && !(is_fp8<T> && native::fp8_saturates)) {
    first = clamp_magnitude(first, largest_finite<T>());
    second = clamp_magnitude(second, largest_finite<T>());
  }
  return native::narrow_pair<T>(first, second);
}

// Rounds to nearest even, or toward zero, and clamps. NaN becomes 0.
template <class To, bool nearest, class F>
CK_DEVICE Unpacked<To> float_to_integer(F x) {
  using Value = Unpacked<To>;
#if defined(CK_NVIDIA)
  if constexpr (is_same<F, f32> && highest<To> <= highest<i32>) {
    const i32 wide = nearest ? native::round_to_i32(x) : native::truncate_to_i32(x);
    return static_cast<Value>(min(max(wide, i32{lowest<To>}), i32{highest<To>}));
  }
#endif
  if constexpr (nearest && is_same<F, f32>) x = CK_BUILTIN(rintf)(x);
  if constexpr (nearest && is_same<F, f64>) x = CK_BUILTIN(rint)(x);
  // The bounds are powers of two, so F holds them exactly.
  constexpr F low = static_cast<F>(lowest<To>), end = 2 * static_cast<F>(highest<To> / 2 + 1);
  const F floored = x == x ? max(x, low) : 0;
  const Value inside = static_cast<Value>(x >= end ? 0 : floored);
  return x >= end ? static_cast<Value>(highest<To>) : inside;
}

template <class To, bool saturating, class From>
CK_DEVICE Unpacked<To> integer_to_integer(From x) {
  if constexpr (saturating && !is_same<From, bool>) {
    if constexpr (highest<To> < highest<From>) x = min(x, static_cast<From>(highest<To>));
    if constexpr (lowest<To> > lowest<From>) x = max(x, static_cast<From>(lowest<To>));
  }
  if constexpr (is_same<To, i4>) {
    return static_cast<i8>(((x & 15) ^ 8) - 8);
  } else {
    return static_cast<To>(x);
  }
}

// Rounds an integer to odd, to between 11 and 24 bits. An f32 holds that, and rounding it to bf16
// is as good as rounding the integer.
template <class I>
CK_DEVICE I shorten(I x) {
  const I magnitude = x > 0 ? x : ~x;
  CK_UNROLL
  for (int length = 24; length < 8 * int{sizeof(I)}; length += 14) {
    const I mask = (I{1} << (length - 10)) - 1;
    if (magnitude >> length) x = (x | ((x & mask) + mask)) & ~mask;
  }
  return x;
}

template <class To, bool saturating, class From>
CK_DEVICE To to_float(From x) {
  if constexpr (!is_narrow_float<To>) {
    const To rounded = static_cast<To>(x);
    if constexpr (saturating) return clamp_magnitude(rounded, largest_finite<To>());
    return rounded;
  } else if constexpr (is_same<From, f64>) {
    return to_float<To, saturating>(portable::round_to_odd(x));
  } else if constexpr (!is_same<From, f32>) {
    // XLA's `astype` rounds twice too. The other formats end before an f32 loses an integer's bits.
    if constexpr (saturating && is_same<To, bf16> && sizeof(From) >= 4) x = shorten(x);
    return to_float<To, saturating>(static_cast<f32>(x));
  } else if constexpr (narrows_natively<To, saturating>) {
    return To{static_cast<Unsigned<sizeof(To)>>(narrow_pair<To, saturating>(x, 0.0f))};
  } else {
    if constexpr (saturating) x = clamp_magnitude(x, largest_finite<To>());
    // The emulator rounds as amd_scalar.h does.
    if constexpr (is_amd && is_same<To, bf16>) return {u16(portable::round_to_upper_half(x) >> 16)};
    return portable::narrow<To>(x);
  }
}

template <class To, bool saturating, class From>
CK_DEVICE Unpacked<To> cast(From x) {
  if constexpr (is_same<To, From> && !saturating) {
    return x;
  } else if constexpr (is_narrow_float<From> || is_same<From, e8m0>) {
    return cast<To, saturating>(widen(x));
  } else if constexpr (is_same<To, bool>) {
    return x != 0;
  } else if constexpr (is_float<To>) {
    return to_float<To, saturating>(x);
  } else if constexpr (is_float<From>) {
    return float_to_integer<To, saturating>(x);
  } else {
    return integer_to_integer<To, saturating>(x);
  }
}

// The word that holds elements `first` and on of `x`, cast to a type of 1 or 2 bytes.
template <class To, bool saturating, class From, int N>
CK_DEVICE u32 cast_word(const Vec<From, N>& x, int first) {
  constexpr int bits = 8 * sizeof(To);
  if constexpr (is_same<From, f32> && narrows_natively<To, saturating>) {
    const u32 low = narrow_pair<To, saturating>(x[first], x[first + 1]);
    if constexpr (bits == 16) {
      return low;
    } else {
      return (low & 0xFFFF) | narrow_pair<To, saturating>(x[first + 2], x[first + 3]) << 16;
    }
#if defined(CK_NVIDIA)
  } else if constexpr (is_same<From, f32> && is_same<To, i8> && saturating) {
    const auto rounded = [&](int i) { return native::round_to_i32(x[first + i]); };
    return native::saturate_to_i8x4(rounded(0), rounded(1), rounded(2), rounded(3));
#endif
  } else {
    u32 word = 0;
    CK_UNROLL
    for (int i = 0; i < 32 / bits; ++i) {
      word |= u32{bit_cast<Unsigned<sizeof(To)>>(cast<To, saturating>(x[first + i]))} << i * bits;
    }
    return word;
  }
}

template <class To, bool saturating, class From, int N>
CK_DEVICE Vec<Unpacked<To>, N> cast(const Vec<From, N>& x) {
  Vec<Unpacked<To>, N> y;
  if constexpr (is_same<To, From> && !saturating) {
    y = x;
  } else if constexpr (native::converts<From> && is_packed<From, N>) {
    constexpr int per_word = 4 / sizeof(From);
    Vec<f32, N> wide;
    CK_UNROLL
    for (int i = 0; i < N; i += 2) {
      const auto pair = native::widen_pair<From>(x.words[i / per_word] >> (i % per_word * 8));
      wide[i] = pair[0];
      wide[i + 1] = pair[1];
    }
    y = cast<To, saturating>(wide);
  } else if constexpr (is_packed<To, N>) {
    constexpr int per_word = 4 / sizeof(To);
    CK_UNROLL
    for (int i = 0; i < N / per_word; ++i) y.words[i] = cast_word<To, saturating>(x, i * per_word);
  } else {
#if !defined(CK_CPU)  // the vectoriser wants the loop
    CK_UNROLL
#endif
    for (int i = 0; i < N; ++i) y[i] = cast<To, saturating>(x[i]);
  }
  return y;
}

}  // namespace detail

template <class To, class From>
CK_DEVICE auto convert(const From& x) {
  return detail::cast<To, false>(x);
}

template <class To, class From>
CK_DEVICE auto saturate(const From& x) {
  return detail::cast<To, true>(x);
}

}  // namespace ck
