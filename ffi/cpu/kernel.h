// The entry point of a native CPU kernel. The handler calls it once for each task of the launch, on
// XLA's threads and in any order.

#pragma once

#include "arch/types.h"

#define CK_KERNEL(name, function, block, blocks_per_core)                                     \
  extern "C" __attribute__((visibility("default"), flatten)) void name(const void* arguments, \
                                                                       ck::i64 task) {        \
    ck::function(*static_cast<const ck::Problem*>(arguments), task);                          \
  }

// Before a loop whose iterations share no memory, so that it is vectorised with no run-time test.
#if defined(__clang__)
#define CK_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define CK_INDEPENDENT _Pragma("GCC ivdep")
#endif
