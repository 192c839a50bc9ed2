// The state of one custom call in an executable, and the launch path that every platform shares.

#pragma once

#include <memory>
#include <vector>

#include "host/drivers.h"
#include "host/modules.h"
#include "host/plan.h"

namespace ck::host {

class Call {
 public:
  using DriverFor = Driver& (*)(const std::string& target);

  // Loads the kernels on the devices that are in use and can run them.
  Call(const xla::ffi::Dictionary& attributes, DriverFor driver_for);

  void load_on_current_device() { load(driver_.current_device()); }
  void execute(const Queue& queue);

 private:
  struct Kernel {
    std::shared_ptr<CodeObject> code;
    DeviceHandles handles;
  };

  void load(int device);
  void* kernel(std::size_t index, int device);
  void pack(const Launch& launch, const Values& values, std::byte* arguments) const;

  const Plan plan_;
  Driver& driver_;
  std::vector<Kernel> kernels_;  // one for each launch
};

}  // namespace ck::host
