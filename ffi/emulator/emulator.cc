// Puts the parts of the emulated GPU together, and runs a grid's clusters one after another.
// Without clusters, each block is one.

#include "emulator/emulator.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "emulator/float_environment.h"
#include "emulator/tma.h"
#include "emulator/wgmma.h"

namespace ck::emulator {
namespace {

// Hopper's, the only emulated chip with either.
constexpr std::size_t max_dynamic_shared_bytes = 227 << 10, max_cluster = 16;

class Emulator final : public HopperMachine {
 public:
  Emulator(const Kernel& kernel, const Launch& launch, const std::vector<Buffer>& buffers)
      : kernel_(kernel), launch_(launch), memory_(scheduler_, buffers) {
    blocks_along_x = launch.grid[0];
    mbarriers = &mbarriers_;
    tma = &tma_;
    wgmma = &wgmma_;
  }

  std::optional<std::string> run_grid() {
    const auto [x, y, z] = launch_.grid;
    const std::uint64_t blocks = std::uint64_t{x} * y * z;
    for (std::uint64_t i = 0; i < blocks && !scheduler_.fault(); i += launch_.cluster) {
      block[0] = i % x;
      block[1] = i / x % y;
      block[2] = i / x / y;
      run_cluster();
    }
    return scheduler_.fault();
  }

  void check(const void* address, int bytes, Access access) override {
    memory_.check(address, bytes, access);
  }

  void* shared(const void* key, int bytes) override { return memory_.shared(key, bytes); }

  void* dynamic_shared(int bytes) override {
    if (std::size_t(bytes) > launch_.shared_bytes) {
      scheduler_.fail("it needs ", bytes, " bytes of dynamic shared memory, and its launch has ",
                      launch_.shared_bytes);
    }
    return memory_.shared(&launch_, launch_.shared_bytes);
  }

  SharedAddress shared_address(const void* pointer) override { return memory_.address_of(pointer); }
  void* shared_pointer(SharedAddress address) override { return memory_.pointer_to(address); }
  void fence_async_proxy() override { scheduler_.clock().fence(); }

  const void* exchange(const void* deposit, int bytes) override {
    return scheduler_.exchange(deposit, bytes);
  }

  void barrier(int line) override { scheduler_.barrier(line); }
  void arrive_in_cluster() override { scheduler_.arrive_in_cluster(); }
  void await_cluster() override { scheduler_.await_cluster(); }

  void named_barrier(int name, int threads, bool waits) override {
    scheduler_.named_barrier(name, threads, waits);
  }

  void start_copy(void* to, const void* from) override { copies_.start(to, from); }
  void close_copy_group() override { copies_.queue().close_group(); }
  void await_copy_groups(int pending) override { copies_.queue().await_groups(pending); }

  void start_direct_load(void* to, const void* from) override {
    start_copy(to, from);
    close_copy_group();
  }

  void await_direct_loads(int pending) override { await_copy_groups(pending); }

 private:
  void run_cluster() {
    memory_.start_cluster();
    mbarriers_.start_cluster();
    wgmma_.start_cluster();
    int live_threads = scheduler_.threads();
    scheduler_.run_cluster([&] {
      kernel_.run_thread(*this, launch_.arguments);
      copies_.end_thread();
      tma_.end_thread();
      wgmma_.end_thread();
      if (--live_threads == 0) mbarriers_.end_cluster();
    });
  }

  const Kernel& kernel_;
  const Launch& launch_;
  Scheduler scheduler_{*this, launch_, kernel_.wave_size};
  Memory memory_;
  Copies copies_{scheduler_, memory_};
  Mbarriers mbarriers_{scheduler_, memory_, copies_};
  Tma tma_{scheduler_, memory_, mbarriers_};
  Wgmma wgmma_{scheduler_, memory_};
};

const char* find_problem(const Kernel& kernel, const Launch& launch) {
  if (launch.block > std::uint32_t(kernel.max_threads)) return "more threads than it allows";
  if (launch.shared_bytes > max_dynamic_shared_bytes) return "more shared memory than a core has";
  if (launch.cluster > max_cluster) return "clusters of more than 16 blocks";
  if (launch.grid[0] % launch.cluster != 0) return "a grid that is not made of whole clusters";
  return nullptr;
}

}  // namespace

void poison_results(const std::vector<Buffer>& buffers) {
  for (const Buffer& result : buffers) {
    const bool holds_operand = std::any_of(
        buffers.begin(), buffers.end(),
        [&](const Buffer& other) { return !other.writable && other.address == result.address; });
    if (result.bytes && !holds_operand) std::memset(result.address, 0xFF, result.bytes);
  }
}

std::optional<std::string> run(const Launch& launch, const std::vector<Buffer>& buffers) {
  const auto* kernel = static_cast<const Kernel*>(dlsym(launch.library, launch.name.c_str()));
  if (!kernel) return "The emulated code object has no kernel called " + launch.name + ".";
  if (const char* problem = find_problem(*kernel, launch)) {
    return text("Emulated kernel ", launch.name, " was launched with ", problem, ".");
  }
  const DefaultFloatEnvironment environment;
  return Emulator(*kernel, launch, buffers).run_grid();
}

}  // namespace ck::emulator
