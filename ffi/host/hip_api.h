// The part of the HIP runtime API (ROCm 6 and later) that ck_jax calls, declared without AMD's
// headers. A test checks these declarations against them.

#pragma once

#include <string>

#include "host/shared_library.h"

namespace ck::host::hip {

using Function = void*;
using Module = void*;
using Stream = void*;

enum CaptureMode { capture_relaxed = 2 };

// hipDeviceProp_tR0600, whose layout is frozen by its suffix.
struct alignas(8) DeviceProperties {
  char before[1160];
  char architecture[256];  // gcnArchName, such as "gfx942:sramecc+:xnack-"
  char after[56];
};

struct Api {
  template <class... Parameters>
  using Call = DriverFunction<Api, Parameters...>;

  explicit Api(void* library) : library(library) {}

  std::string describe(int status) const {
    const auto text = [&](const char* function) {
      return reinterpret_cast<const char* (*)(int)>(symbol(library, function))(status);
    };
    return std::string(text("hipGetErrorName")) + " (" + text("hipGetErrorString") + ")";
  }

  void* const library;
  Call<int*> get_device{this, "hipGetDevice"};
  Call<int> set_device{this, "hipSetDevice"};
  Call<DeviceProperties*, int> device_properties{this, "hipGetDevicePropertiesR0600"};
  Call<CaptureMode*> exchange_capture_mode{this, "hipThreadExchangeStreamCaptureMode"};
  Call<Module*, const void*> load_module{this, "hipModuleLoadData"};
  Call<Module> unload_module{this, "hipModuleUnload"};
  Call<Function*, Module, const char*> module_function{this, "hipModuleGetFunction"};
  Call<Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,
       void**, void**>
      launch{this, "hipModuleLaunchKernel"};
};

}  // namespace ck::host::hip
