// Code objects, shared by every call site that holds the same bytes, and loaded once a device.

#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "host/drivers.h"
#include "host/error.h"

namespace ck::host {

inline constexpr int max_devices = 64;

// A driver's handle for each device, made on first use. Later uses take no lock.
class DeviceHandles {
 public:
  void* find(int device) const { return handles_[device].load(std::memory_order_acquire); }

  template <class Make>
  void* find_or_make(int device, Make make) {
    if (device < 0 || device >= max_devices) {
      fail("device ", device, " is beyond the ", max_devices, " that one process may use");
    }
    if (void* handle = find(device)) return handle;
    // Each device has its own lock: a load may wait for a collective that needs the other devices.
    const std::lock_guard lock(mutexes_[device]);
    if (!find(device)) handles_[device].store(make(), std::memory_order_release);
    return find(device);
  }

 private:
  inline static std::array<std::recursive_mutex, max_devices> mutexes_;
  std::array<std::atomic<void*>, max_devices> handles_{};
};

// It is unloaded when the last executable that holds it dies.
class CodeObject {
 public:
  static std::shared_ptr<CodeObject> share(Driver& driver, std::string_view code);
  static std::size_t live_count();
  ~CodeObject();

  void* module(int device) {
    return modules_.find_or_make(device, [&] { return driver_.load(device, code_); });
  }

 private:
  CodeObject(Driver& driver, std::string_view code) : driver_(driver), code_(code) {}

  Driver& driver_;
  const std::string code_;
  DeviceHandles modules_;
};

}  // namespace ck::host
