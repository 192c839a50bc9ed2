// Memory on the CPU, so that native kernels can share code with the GPU's. A CPU task has no lanes.

#pragma once

#include "arch/types.h"

namespace ck::native {

constexpr int cache_line = 64;
#if defined(__AVX512F__)
constexpr int register_bytes = 64;
#elif defined(__AVX2__)
constexpr int register_bytes = 32;
#else
constexpr int register_bytes = 16;
#endif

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

}  // namespace ck::native
