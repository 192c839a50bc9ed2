// What CUDA and HIP do alike: they keep a module for each code object and device.

#pragma once

#include "host/drivers.h"

namespace ck::host {

// `api()` gives the vendor's functions. A `DeviceScope` makes a device current, and permits loading
// while XLA is capturing a command buffer.
template <auto api, class DeviceScope>
class GpuDriver : public Driver {
 public:
  void* load(int device, const std::string& code) final {
    const DeviceScope scope(device);
    void* module;
    api().load_module(&module, code.data());
    return module;
  }

  void unload(int device, void* module) noexcept final {
    try {
      const DeviceScope scope(device);
      api().unload_module(module);
    } catch (const std::exception&) {
      // The driver has shut down or lost the device, and the module is gone with it.
    }
  }

  void* kernel(int device, void* module, const Launch& launch) final {
    const DeviceScope scope(device);
    void* function;
    api().module_function(&function, module, launch.name.c_str());
    permit(function, launch);
    return function;
  }

 private:
  // Lets `function` use the shared memory and the clusters that `launch` asks for.
  virtual void permit(void* function, const Launch& launch) = 0;
};

}  // namespace ck::host
