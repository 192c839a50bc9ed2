// The XLA FFI handlers. One set for each platform serves every op.

#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace ck::host {

struct Handlers {
  const char* platform;  // as `jax.ffi` spells it
  XLA_FFI_Handler* instantiate;
  XLA_FFI_Handler* initialize;  // may be null
  XLA_FFI_Handler* execute;
};

std::vector<Handlers> handlers();

}  // namespace ck::host
