// Traffic between a CPU core and memory, for arrays that outgrow the caches.

#pragma once

#include "arch/cpu.h"

namespace ck::native {

// Asks for `bytes` from `address` on, which need not exist.
template <int bytes>
CK_DEVICE void prefetch_run(const void* address) {
  CK_UNROLL
  for (int i = 0; i < bytes; i += cache_line) {
    __builtin_prefetch(static_cast<const u8*>(address) + i, 0, 2);
    asm volatile("" ::);  // or GCC finds that the loop does nothing, and drops it
  }
}

// Stores whole, aligned cache lines without first reading them, as a plain x86 store must.
// `finish_streaming` has to follow before another thread may read them.
template <int bytes>
CK_DEVICE void stream_run(void* to, const void* from) {
  static_assert(bytes % cache_line == 0);
#if defined(__x86_64__)
  using Words = long long __attribute__((vector_size(register_bytes)));
  CK_UNROLL
  for (int i = 0; i < bytes / int(sizeof(Words)); ++i) {
    Words words;
    __builtin_memcpy(&words, static_cast<const u8*>(from) + i * sizeof words, sizeof words);
#if defined(__SANITIZE_ADDRESS__)  // which does not see into assembly
    static_cast<Words*>(to)[i] = words;
#elif defined(__AVX__)
    asm("vmovntps %1, %0" : "=m"(static_cast<Words*>(to)[i]) : "v"(words));
#else
    asm("movntps %1, %0" : "=m"(static_cast<Words*>(to)[i]) : "x"(words));
#endif
  }
#else
  __builtin_memcpy(to, from, bytes);  // Arm's cores notice such runs by themselves
#endif
}

CK_DEVICE bool starts_line(const void* address) {
  return reinterpret_cast<u64>(address) % cache_line == 0;
}

CK_DEVICE void finish_streaming() {
#if defined(__x86_64__)
  asm volatile("sfence" ::: "memory");
#endif
}

}  // namespace ck::native
