// Memory on the CPU, so that native kernels can share code with the GPU's. A CPU task has no lanes.

#pragma once

#include "arch/types.h"

namespace ck {

CK_DEVICE void prefetch_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

namespace native {

template <int bytes>
using Piece = Conditional<bytes == 16, Vec<u64, 2>, Unsigned<bytes>>;

template <bool once, class P>
CK_DEVICE P load(const P* address) {
  P x;
  __builtin_memcpy(&x, static_cast<const void*>(address), sizeof x);
  return x;
}

template <class P>
CK_DEVICE void store(P* address, P x) {
  __builtin_memcpy(static_cast<void*>(address), &x, sizeof x);
}

CK_DEVICE u32 shuffle(u32 word, int) { return word; }
CK_DEVICE u32 shuffle_xor(u32 word, int) { return word; }
CK_DEVICE u32 opaque(u32 word) { return word; }

// Widens as many of `count` values as an instruction can, and says how many. Compilers do not find
// the instruction for a loop.
CK_DEVICE int widen_halves(const f16* from, f32* to, int count) {
  int done = 0;
#if defined(__F16C__)
  using Halves = i16 __attribute__((vector_size(16)));
  for (; done + 8 <= count; done += 8) {
    Halves halves;
    __builtin_memcpy(&halves, from + done, sizeof halves);
    const auto floats = __builtin_ia32_vcvtph2ps256(halves);
    __builtin_memcpy(to + done, &floats, sizeof floats);
  }
#endif
  return done;
}

}  // namespace native
}  // namespace ck
