// Hints to the cache and the compiler. None of them changes a value.

#pragma once

#include "arch/device.h"

namespace ck::hopper {

#if defined(CK_EMULATED)

inline void prefetch_l1(const void*) {}
inline void keep_branch() {}
inline void fence_schedule() {}

#else

CK_DEVICE void prefetch_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Keeps the compiler from turning the branch around it into one selection for each value.
CK_DEVICE void keep_branch() { asm volatile(""); }

// The assembler moves no arithmetic across this instruction, which only counts a profiler's event.
CK_DEVICE void fence_schedule() { asm volatile("pmevent 0;" ::: "memory"); }

#endif

}  // namespace ck::hopper
