// Casts of runs of values on the CPU, where a compiler makes poor code of the scalar cast's loop.

#pragma once

#include "arch/types.h"

namespace ck::native {

// Casts whole vectors of the `count` values, as `convert` would, if it has a quick way for these
// types. Returns how many values it has cast. The caller casts the rest.
template <class From, class To>
CK_DEVICE int convert_prefix(const From* from, To* to, int count) {
  int done = 0;
#if defined(__AVX2__) && defined(__F16C__)
  using Floats = f32 __attribute__((vector_size(32)));
  using Words = i32 __attribute__((vector_size(32)));
  using UnsignedWords = u32 __attribute__((vector_size(32)));
  using Quads = long long __attribute__((vector_size(32)));
  using Bytes = char __attribute__((vector_size(32)));
  using Halves = i16 __attribute__((vector_size(16)));
  using UnsignedHalves = u16 __attribute__((vector_size(16)));
  const auto at = [&](int i, auto values) {
    __builtin_memcpy(&values, from + i, sizeof values);
    return values;
  };
  const auto put = [&](const auto values) { __builtin_memcpy(to + done, &values, sizeof values); };
  const auto from_f16 = [](auto halves) {
    Floats floats;  // clang 22 has no builtin for this instruction
    asm("vcvtph2ps %1, %0" : "=x"(floats) : "x"(halves));
    return floats;
  };
  if constexpr (is_same<From, f16> && is_same<To, f32>) {
    for (; done + 8 <= count; done += 8) put(from_f16(at(done, Halves{})));
  } else if constexpr (is_one_of<From, e4m3, e5m2> && is_same<To, f32>) {
    for (; done + 8 <= count; done += 8) {
      using Longs = i64 __attribute__((vector_size(16)));
      UnsignedHalves bytes;
      asm("vpmovsxbw %1, %0" : "=x"(bytes) : "x"(Longs{at(done, i64{})}));
      if constexpr (is_same<From, e5m2>) {
        put(from_f16(bytes << 8));
      } else {
        // As an f16, each is 256 times too small. Only NaN carries into the exponent's first bit.
        const UnsignedHalves halves = bytes << 7 & 0xBF80;
        put(from_f16(halves | ((halves + 0x80) & 0x4000)) * 256);
      }
    }
  } else if constexpr (is_same<From, e2m1> && is_same<To, f32>) {
    // A code picks its magnitude, and then gives it a sign. The table cancels its other three bits.
    constexpr UnsignedWords lane = {0, 1, 2, 3, 4, 5, 6, 7};
    const auto table = Floats(UnsignedWords(Floats{0, 0.5, 1, 1.5, 2, 3, 4, 6}) ^ lane << 28);
    for (; done + 8 <= count; done += 8) {
      const UnsignedWords codes = (at(done / 2, u32{}) + UnsignedWords{}) >> 4 * lane;
      put(UnsignedWords(__builtin_ia32_permvarsf256(table, Words(codes))) ^ codes << 28);
    }
  } else if constexpr (is_same<From, bf16> && is_same<To, f32>) {
    // The load fills both halves of the register, so one shuffle within the halves does it all.
    constexpr char o = -1;  // gives zero
    constexpr Bytes spread = {o, o, 0, 1, o, o, 2,  3,  o, o, 4,  5,  o, o, 6,  7,
                              o, o, 8, 9, o, o, 10, 11, o, o, 12, 13, o, o, 14, 15};
    for (; done + 8 <= count; done += 8) {
      Bytes twice;
#if defined(__SANITIZE_ADDRESS__)  // which does not see into assembly
      const Halves halves = at(done, Halves{});
#else
      const auto& halves = *reinterpret_cast<const bf16(*)[8]>(from + done);
#endif
      asm("vbroadcasti128 %1, %0" : "=x"(twice) : "m"(halves));
      put(__builtin_ia32_pshufb256(twice, spread));
    }
  } else if constexpr (is_same<From, f32> && is_same<To, f16>) {
    constexpr int to_nearest_even = 0;
    for (; done + 8 <= count; done += 8) {
      put(__builtin_ia32_vcvtps2ph256(at(done, Floats{}), to_nearest_even));
    }
  } else if constexpr (is_same<From, f32> && is_same<To, bf16>) {
    const auto rounded_at = [&](int i) {
      const Floats x = at(i, Floats{});
      const auto bits = UnsignedWords(x), is_nan = UnsignedWords(x != x);
      return Words(((bits + 0x7FFF + (bits >> 16 & 1)) | is_nan) >> 16);
    };
    for (; done + 16 <= count; done += 16) {
      // Packing interleaves the halves of its operands.
      const auto mixed = Quads(__builtin_ia32_packusdw256(rounded_at(done), rounded_at(done + 8)));
      put(__builtin_ia32_permdi256(mixed, 0b11'01'10'00));
    }
    if (done + 8 <= count) {
      const auto mixed = Quads(__builtin_ia32_packusdw256(rounded_at(done), Words{}));
      const Quads ordered = __builtin_ia32_permdi256(mixed, 0b11'01'10'00);
      __builtin_memcpy(to + done, &ordered, sizeof(Halves));
      done += 8;
    }
  }
#endif
  return done;
}

}  // namespace ck::native
