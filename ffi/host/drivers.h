// What `Call` needs of a platform, for CUDA, HIP and the CPU. A failure throws, naming its cause.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "host/error.h"
#include "host/plan.h"

namespace ck::host {

// Where one execution runs: XLA's stream on a GPU, its thread pool on the CPU.
struct Queue {
  Buffers buffers;
  void* stream;
  xla::ffi::ThreadPool* threads;
};

class Driver {
 public:
  // The device that XLA has made current on the calling thread.
  virtual int current_device() = 0;

  // The devices that are known to be in use while XLA compiles.
  virtual std::vector<int> devices_in_use() = 0;

  virtual std::string architecture(int device) = 0;
  virtual bool runs(int device, const std::string& target) {
    return architecture(device) == target;
  }
  virtual std::int64_t max_blocks(std::uint32_t block) = 0;  // along x

  virtual void* load(int device, const std::string& code) = 0;
  virtual void unload(int device, void* module) noexcept = 0;
  virtual void* kernel(int device, void* module, const Launch& launch) = 0;

  virtual void encode(const TensorMap&, const Values&, std::byte* /*descriptor*/) {
    fail("the kernel takes a tensor map, which only NVIDIA GPUs have");
  }

  virtual void begin(const Queue&) {}  // before the first launch of a call
  virtual void launch(const Queue& queue, void* kernel, const Dispatch& dispatch) = 0;

 protected:
  ~Driver() = default;
};

// A GPU driver opens its vendor's library when it is first asked about a device.
Driver& cuda_driver();
Driver& hip_driver();

// The emulator for a target such as "emulate:gfx942", and otherwise native kernels.
Driver& cpu_driver(const std::string& target);

// The instruction sets that this CPU runs, best first, as the compiler's -march names them.
std::vector<std::string> cpu_levels();

// AMD's dispatch packet counts threads, not blocks, in 32 bits.
inline std::int64_t max_amd_blocks(std::uint32_t block) { return UINT32_MAX / block; }

}  // namespace ck::host
