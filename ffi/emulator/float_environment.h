// XLA flushes subnormals to zero in its CPU threads. A GPU does not, so neither does a kernel that
// runs on the CPU, emulated or natively, while one of these is in scope.

#pragma once

#include <cfenv>

namespace ck {

class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace ck
