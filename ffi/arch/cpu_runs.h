// Casts of runs of values on the CPU, where a compiler makes poor code of the scalar cast's loop.

#pragma once

#include "arch/types.h"

namespace ck::native {

// Widens as many of `count` values as an instruction can, and says how many.
CK_DEVICE int widen_halves(const f16* from, f32* to, int count) {
  int done = 0;
#if defined(__F16C__)
  for (; done + 8 <= count; done += 8) {
    i16 __attribute__((vector_size(16))) halves;
    f32 __attribute__((vector_size(32))) floats;
    __builtin_memcpy(&halves, from + done, sizeof halves);
    asm("vcvtph2ps %1, %0" : "=x"(floats) : "x"(halves));  // clang 22 has no builtin for it
    __builtin_memcpy(to + done, &floats, sizeof floats);
  }
#endif
  return done;
}

// Casts as many of `count` values as it has a quick way for, as `convert` would, and says how many.
template <class From, class To>
CK_DEVICE int narrow_run(const From* from, To* to, int count) {
  int done = 0;
#if defined(__AVX2__) && defined(__F16C__)
  using Floats = f32 __attribute__((vector_size(32)));
  using Words = i32 __attribute__((vector_size(32)));
  using UnsignedWords = u32 __attribute__((vector_size(32)));
  using Quads = long long __attribute__((vector_size(32)));
  const auto floats_at = [&](int i) {
    Floats x;
    __builtin_memcpy(&x, from + i, sizeof x);
    return x;
  };
  if constexpr (is_same<From, f32> && is_same<To, f16>) {
    for (; done + 8 <= count; done += 8) {
      const auto halves = __builtin_ia32_vcvtps2ph256(floats_at(done), 0);  // to nearest even
      __builtin_memcpy(to + done, &halves, sizeof halves);
    }
  } else if constexpr (is_same<From, f32> && is_same<To, bf16>) {
    const auto rounded_at = [&](int i) {
      const Floats x = floats_at(i);
      const auto bits = UnsignedWords(x);
      return Words((x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000) >> 16);
    };
    for (; done + 16 <= count; done += 16) {
      // Packing interleaves the halves of its operands.
      const auto mixed = Quads(__builtin_ia32_packusdw256(rounded_at(done), rounded_at(done + 8)));
      const Quads packed = __builtin_ia32_permdi256(mixed, 0b11'01'10'00);
      __builtin_memcpy(to + done, &packed, sizeof packed);
    }
  }
#endif
  return done;
}

}  // namespace ck::native
