// The arithmetic that turns quantized weights, their zero points and their scales into pairs of the
// 16-bit floats that `wgmma` multiplies. With few rows, each of its instructions shows in the time.

#pragma once

#include "arch/widening.h"
#include "kernels/gemm/scaling.h"

namespace ck::hopper {

// Pair `i` of a run of `count` values. A run of one gives its value twice.
template <int count, class T, int N>
CK_DEVICE StoredPair<T> pair_of(const Vec<T, N>& run, int i) {
  using Word = Unsigned<min(int(sizeof(run)), 4)>;
  constexpr int per_word = 32 / bits_of<T>;
  const u32 word = bit_cast<Vec<Word, sizeof(run) / sizeof(Word)>>(run)[2 * i / per_word];
  return {word, 2 * i % per_word, word, min(2 * i + 1, count - 1) % per_word};
}

// The same pair, as float32.
template <class T, int N>
CK_DEVICE Vec<f32, 2> widened_pair(const Vec<T, N>& run, int i) {
  return {convert<f32>(run[2 * i]), convert<f32>(run[min(2 * i + 1, N - 1)])};
}

// How a scale becomes 16-bit words, and how those multiply a pair of T.
template <class T, class Scale>
struct ScaleWords {
  static constexpr bool is_exact = is_same<Scale, T> || (is_same<T, bf16> && sizeof(Scale) == 1);
  static constexpr int count = is_exact ? 1 : 2;

  static_assert(is_exact || is_same<T, bf16>, "the scales may lie beyond float16's range");

  // The words of pair `i`. A rounded scale would put the same error into a whole block, so a second
  // word holds the rest.
  template <int N>
  static CK_DEVICE Vec<u32, count> of(const Vec<Scale, N>& run, int i) {
    if constexpr (is_exact) {
      return {widen_pair<T>(pair_of<N>(run, i))};
    } else {
      const auto scales = widened_pair(run, i);
      const u32 upper = pair_up<16>(bit_cast<u32>(scales[0]), 1, bit_cast<u32>(scales[1]), 1);
      const Vec<f32, 2> kept = unpack_halves<T>(upper);
      const Vec<f32, 2> rest = {scales[0] - kept[0], scales[1] - kept[1]};
      return {upper, bit_cast<u32>(convert<T>(rest))};
    }
  }

  static CK_DEVICE u32 multiply(u32 pair, const u32* words) {
    if constexpr (is_exact) return multiply_halves<T>(pair, words[0]);
    return multiply_halves<T>(pair, words[0], multiply_halves<T>(pair, words[count - 1]));
  }
};

// The same for a loop that scales each block's sums: the words are the halves of a float32.
template <class Scale>
struct ScaleHalves {
  static constexpr int count = 2;

  template <int N>
  static CK_DEVICE Vec<u32, count> of(const Vec<Scale, N>& run, int i) {
    const auto scales = bit_cast<Vec<u32, 2>>(widened_pair(run, i));
    return {pair_up<16>(scales[0], 0, scales[1], 0), pair_up<16>(scales[0], 1, scales[1], 1)};
  }

  static CK_DEVICE u32 multiply(u32 pair, const u32*) { return pair; }
};

template <class Problem, bool = Form<Problem>::has_zero_points>
struct ZeroPointType {
  using Type = typename Problem::BZeroPoint::Element;
};
template <class Problem>
struct ZeroPointType<Problem, false> {
  using Type = i8;  // none is read
};

// Widens weights and takes their zero points away. The results are too small by `factor`.
template <class Problem>
class Widening {
  using T = typename Problem::A;
  using Stored = typename Problem::B;
  using Zero = typename ZeroPointType<Problem>::Type;

  // Shrunk integers take fewer instructions, but float16 has no range to spare for their scales.
  static constexpr bool shrinks =
      is_small_integer<Stored> &&
      (is_same<T, bf16> || Problem::promotes || Problem::b_scale_block == 0);
  using Shrunk = ShrunkIntegers<T, Conditional<shrinks, Stored, i8>>;

 public:
  static constexpr f32 factor = shrinks ? Shrunk::factor : 1;

  static CK_DEVICE u32 widen(StoredPair<Stored> pair) {
    if constexpr (shrinks) {
      return Shrunk::subtract(pair);
    } else {
      return widen_pair<T>(pair);
    }
  }

  using Zeros = Conditional<shrinks, Shrunk, ZeroPoints<T, Stored, Zero>>;
};

}  // namespace ck::hopper
