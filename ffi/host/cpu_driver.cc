// Loads host shared objects from memory, and runs them natively or in the wave emulator.

#include <sys/mman.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <memory>
#include <thread>

#include "emulator/emulator.h"
#include "emulator/float_environment.h"
#include "emulator/tensor_map.h"
#include "host/drivers.h"
#include "host/shared_library.h"

namespace ck::host {
namespace {

namespace ffi = xla::ffi;

// dlopen returns the library that it already holds under a path, and file descriptors are reused.
// So each load spells the path in a new way: the bits of a counter, as "./" and "/".
std::string unique_path(int descriptor) {
  static std::atomic<std::uint64_t> loads = 1;
  std::string path = "/proc/self/fd/";
  for (std::uint64_t bits = loads++; bits != 0; bits >>= 1) path += bits & 1 ? "./" : "/";
  return path + std::to_string(descriptor);
}

std::size_t bytes_of(const ffi::AnyBuffer& buffer) {
  const bool packed = buffer.element_type() == ffi::S4 || buffer.element_type() == ffi::U4;
  return packed ? (buffer.element_count() + 1) / 2 : buffer.size_bytes();
}

class HostDriver : public Driver {
 public:
  int current_device() final { return 0; }  // JAX's CPU devices share one address space
  std::vector<int> devices_in_use() final { return {0}; }
  std::string architecture(int) final { return "a CPU (" + cpu_levels().front() + ")"; }

  void* load(int, const std::string& code) final {
    const int file = memfd_create("ck_jax_kernel", MFD_CLOEXEC);
    if (file < 0) fail("memfd_create failed: ", std::strerror(errno));
    const bool written = write(file, code.data(), code.size()) == static_cast<ssize_t>(code.size());
    void* library = written ? dlopen(unique_path(file).c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
    const char* cause = written ? dlerror() : "no room for it in memory";
    close(file);
    if (!library) fail("cannot load a CPU kernel: ", cause);
    return library;
  }

  void unload(int, void* library) noexcept final { dlclose(library); }
};

class EmulatedDriver final : public HostDriver {
 public:
  bool runs(int, const std::string&) override { return true; }
  std::int64_t max_blocks(std::uint32_t block) override { return max_amd_blocks(block); }
  void* kernel(int, void* library, const Launch&) override { return library; }

  void encode(const TensorMap& map, const Values& values, std::byte* descriptor) override {
    const auto at = [&](const std::vector<Slot>& slots) {
      Values items;
      for (Slot slot : slots) items.push_back(values[slot]);
      return items;
    };
    const auto problem =
        emulator::encode({values[map.address], map.element_bytes, map.swizzle_bytes, at(map.sizes),
                          at(map.byte_strides), at(map.box), at(map.lower_corner),
                          at(map.upper_corner), at(map.window_strides)},
                         descriptor);
    if (problem) fail("the emulator refuses a tensor map: ", *problem);
  }

  void begin(const Queue& queue) override { emulator::poison_results(ranges(queue.buffers)); }

  void launch(const Queue& queue, void* library, const Dispatch& dispatch) override {
    const Launch& launch = dispatch.launch;
    const auto fault = emulator::run({library, launch.name, dispatch.grid, launch.block,
                                      launch.shared_bytes, dispatch.arguments, launch.cluster},
                                     ranges(queue.buffers));
    if (fault) fail(*fault);
  }

 private:
  static std::vector<emulator::Buffer> ranges(const Buffers& buffers) {
    std::vector<emulator::Buffer> ranges;
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      const ffi::AnyBuffer buffer = buffers[i];
      ranges.push_back({buffer.untyped_data(), bytes_of(buffer), i >= buffers.operands.size()});
    }
    return ranges;
  }
};

// The tasks of one native launch. Threads claim them one at a time.
class Tasks {
 public:
  using Kernel = void (*)(const void* arguments, std::int64_t task);

  Tasks(Kernel kernel, const void* arguments, std::int64_t count)
      : kernel_(kernel), arguments_(arguments), count_(count) {}

  void work() {
    const DefaultFloatEnvironment environment;
    for (std::int64_t task; (task = next_.fetch_add(1, std::memory_order_relaxed)) < count_;) {
      kernel_(arguments_, task);
      finished_.fetch_add(1, std::memory_order_release);
    }
  }

  void wait() const {
    while (finished_.load(std::memory_order_acquire) < count_) std::this_thread::yield();
  }

 private:
  const Kernel kernel_;
  const void* const arguments_;
  const std::int64_t count_;
  std::atomic<std::int64_t> next_ = 0, finished_ = 0;
};

// XLA allocates results anew for each call, and a large one is often freshly mapped. Its page
// faults then take several times as long as the kernel: 13 ms for 16 MB on a Zen 3 virtual machine,
// against 2 ms in huge pages. Many distributions give those only on request.
void request_huge_pages(const ffi::AnyBuffer& buffer) {
  constexpr std::uintptr_t huge_page = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(buffer.untyped_data());
  const std::uintptr_t first = (start + huge_page - 1) / huge_page * huge_page;
  const std::uintptr_t end = (start + bytes_of(buffer)) / huge_page * huge_page;
  // It is only advice, so a refusal is no error.
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

class NativeDriver final : public HostDriver {
 public:
  bool runs(int, const std::string& target) override {
    const std::vector<std::string> levels = cpu_levels();
    return std::find(levels.begin(), levels.end(), target) != levels.end();
  }

  std::int64_t max_blocks(std::uint32_t) override { return UINT32_MAX; }

  void* kernel(int, void* library, const Launch& launch) override {
    return symbol(library, launch.name.c_str());
  }

  void begin(const Queue& queue) override {
    const Buffers& buffers = queue.buffers;
    for (auto i = buffers.operands.size(); i < buffers.size(); ++i) request_huge_pages(buffers[i]);
  }

  // The caller works too, and then waits only for tasks that are already running. So a busy pool
  // cannot deadlock it: a helper that starts late finds no task, and touches only `tasks`.
  void launch(const Queue& queue, void* kernel, const Dispatch& dispatch) override {
    const auto function = reinterpret_cast<Tasks::Kernel>(kernel);
    const std::int64_t count = dispatch.grid[0];
    if (count == 1) return Tasks(function, dispatch.arguments, 1).work();
    const auto tasks = std::make_shared<Tasks>(function, dispatch.arguments, count);
    const std::int64_t threads = std::min(count, queue.threads->num_threads());
    for (std::int64_t i = 1; i < threads; ++i) queue.threads->Schedule([tasks] { tasks->work(); });
    tasks->work();
    tasks->wait();
  }
};

}  // namespace

Driver& cpu_driver(const std::string& target) {
  static EmulatedDriver emulated;
  static NativeDriver native;
  if (target.rfind("emulate:", 0) == 0) return emulated;
  return native;
}

std::vector<std::string> cpu_levels() {
#if defined(__x86_64__)
  // A hypervisor may hide any one feature, and clang's builtin knows only some of them.
  unsigned basic = 0, extended = 0, unused;
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid(0x80000001, &unused, &unused, &extended, &unused);
  const bool v3 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                  __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
                  (basic & bit_F16C) && (basic & bit_MOVBE) && (extended & bit_LZCNT);
  const bool v4 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (v3 && v4) return {"x86-64-v4", "x86-64-v3", "x86-64"};
  if (v3) return {"x86-64-v3", "x86-64"};
  return {"x86-64"};
#elif defined(__aarch64__)
  return {"armv8-a"};
#else
#error "ck_jax builds for x86-64 and AArch64"
#endif
}

}  // namespace ck::host
