// The entry point of a native CPU kernel. The handler calls it once for each task of the launch, on
// XLA's threads and in any order.
#pragma once

#include "arch/types.h"

#define CK_KERNEL(name, function, block, blocks_per_core)                                     \
  extern "C" __attribute__((visibility("default"), flatten)) void name(const void* arguments, \
                                                                       ck::i64 task) {        \
    ck::function(*static_cast<const ck::Problem*>(arguments), task);                          \
  }
