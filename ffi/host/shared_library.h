// Opens a vendor's driver at run time, so that one build serves machines with and without it.

#pragma once

#include <dlfcn.h>

#include <initializer_list>

#include "host/error.h"

namespace ck::host {

// The first of `sonames` that the process has loaded, or null. JAX's plugin has chosen the copy
// that owns XLA's streams, and a second copy would not know them.
inline void* find_loaded(std::initializer_list<const char*> sonames) {
  for (const char* soname : sonames) {
    if (void* library = dlopen(soname, RTLD_NOW | RTLD_NOLOAD)) return library;
  }
  return nullptr;
}

inline void* symbol(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (!address) fail("cannot find ", name, ": ", dlerror());
  return address;
}

// A function of a C API that returns a status. A call throws if that is not zero.
template <class Api, class... Parameters>
class DriverFunction {
 public:
  DriverFunction(const Api* api, const char* name)
      : api_(api),
        name_(name),
        function_(reinterpret_cast<int (*)(Parameters...)>(symbol(api->library, name))) {}

  void operator()(Parameters... arguments) const {
    if (const int status = function_(arguments...)) {
      fail(name_, " failed: ", api_->describe(status));
    }
  }

  int unchecked(Parameters... arguments) const noexcept { return function_(arguments...); }

 private:
  const Api* api_;
  const char* name_;
  int (*function_)(Parameters...);
};

}  // namespace ck::host
