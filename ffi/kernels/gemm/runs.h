// A *run* is some neighbouring values of one row, which a thread moves together. These functions
// cast, split and join runs in registers.

#pragma once

#include "arch/widening.h"

namespace ck {

// N consecutive values as they lie in memory, where those of 4 bits are packed two to a byte.
template <class T, int N>
using Run = Vec<T, bits_of<T> == 4 ? (N + 1) / 2 : N>;

// Casts values that `To` holds exactly.
template <class To, class From, int N>
CK_DEVICE Vec<To, N> convert_exactly(const Vec<From, N>& values) {
  if constexpr (is_amd && is_same<To, bf16> && N % 2 == 0) {
    Vec<bf16, N> halves;
    CK_UNROLL
    for (int i = 0; i < N; i += 2) {
      halves.words[i / 2] = pack_exactly<To>({values[i], values[i + 1]});
    }
    return halves;
  } else {
    return convert<To>(values);
  }
}

// The N values of a run, cast to `To`.
template <class To, int N, class From, int stored>
CK_DEVICE Vec<To, N> convert_run(const Vec<From, stored>& run) {
  if constexpr (bits_of<From> == 4 || (is_small_integer<From> && is_float<To>)) {
    constexpr int bits = bits_of<From>, per_word = 32 / bits, top = 1 << (bits - 1);
    constexpr int bias = is_signed<From> ? top : 0;
    using Word = Unsigned<min(stored, 4)>;
    const auto words = bit_cast<Vec<Word, stored / sizeof(Word)>>(run);
    if constexpr (is_same<From, e2m1> && widens_in_pairs<To, From> && N % 2 == 0) {
      Vec<u32, N / 2> pairs;
      static_for<N / 2>([&](int i) {
        const u32 word = words[i / 4];
        pairs[i] = widen_pair<To, From>({word, 2 * i % 8, word, 2 * i % 8 + 1});
      });
      return bit_cast<Vec<To, N>>(pairs);
    }
    Vec<Conditional<is_float<To>, f32, i32>, N> values;
    CK_UNROLL
    for (int i = 0; i < N; ++i) {
      const u32 word = words[i / per_word] ^ bias * (bits == 4 ? 0x11111111u : 0x01010101u);
      const u32 biased = word >> i % per_word * bits & (2 * top - 1);
      if constexpr (is_same<From, e2m1>) {
        values[i] = bit_cast<f32>(portable::widen_e2m1(biased));
      } else if constexpr (is_float<To>) {
        // The low bits of 2^23 count in ones. NVIDIA's own conversion has an eighth of the rate.
        values[i] = bit_cast<f32>(0x4B000000 | biased) - (0x1p23f + bias);
      } else {
        values[i] = i32(biased) - bias;
      }
    }
    return convert_exactly<To>(values);
  } else {
    return convert<To>(run);
  }
}

// The same bits as `count` equal parts.
template <int count, class T, int N>
CK_DEVICE auto split(const Vec<T, N>& whole) {
  return bit_cast<Vec<Vec<T, N / count>, count>>(whole);
}

template <class T, int N, int count>
CK_DEVICE auto join(const Vec<Vec<T, N>, count>& parts) {
  return bit_cast<Vec<T, N * count>>(parts);
}

template <class T, int N>
CK_DEVICE void add_to(Vec<T, N>& total, const Vec<T, N>& term) {
  CK_UNROLL
  for (int i = 0; i < N; ++i) total[i] += term[i];
}

}  // namespace ck
