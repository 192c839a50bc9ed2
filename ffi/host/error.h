// The one exception of the host code. The handlers turn it into an XLA error.

#pragma once

#include <sstream>
#include <stdexcept>

namespace ck::host {

template <class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace ck::host
