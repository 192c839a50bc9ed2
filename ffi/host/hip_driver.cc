// Loads and launches kernels on AMD GPUs.

#include "host/gpu_driver.h"
#include "host/hip_api.h"

namespace ck::host {
namespace {

using namespace hip;

const Api& api() {
  static const Api* const api = [] {
    void* library = find_loaded({"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"});
    if (!library) fail("the HIP runtime, libamdhip64.so.7 or .so.6, is not loaded");
    return new Api(library);
  }();
  return *api;
}

class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    api().get_device(&previous_);
    api().set_device(device);
    api().exchange_capture_mode(&mode_);
  }

  ~DeviceScope() {
    api().exchange_capture_mode.unchecked(&mode_);
    api().set_device.unchecked(previous_);
  }

 private:
  int previous_;
  CaptureMode mode_ = capture_relaxed;
};

class HipDriver final : public GpuDriver<api, DeviceScope> {
 public:
  int current_device() override {
    int device;
    api().get_device(&device);
    return device;
  }

  // HIP cannot say, and loading on every visible GPU would take memory from other processes.
  // The handler's initialize stage loads instead.
  std::vector<int> devices_in_use() override { return {}; }

  std::string architecture(int device) override {
    DeviceProperties properties{};
    api().device_properties(&properties, device);
    const std::string name = properties.architecture;
    return name.substr(0, name.find(':'));
  }

  std::int64_t max_blocks(std::uint32_t block) override { return max_amd_blocks(block); }

  void permit(Function, const Launch& launch) override {
    if (launch.cluster > 1) fail(launch.name, " needs clusters, which only NVIDIA GPUs have");
  }

  void launch(const Queue& queue, void* kernel, const Dispatch& dispatch) override {
    const auto [x, y, z] = dispatch.grid;
    void* parameters[] = {dispatch.arguments};
    api().launch(kernel, x, y, z, dispatch.launch.block, 1, 1, dispatch.launch.shared_bytes,
                 queue.stream, parameters, nullptr);
  }
};

}  // namespace

Driver& hip_driver() {
  static HipDriver driver;
  return driver;
}

}  // namespace ck::host
