// Loads a plan's kernels, sizes their grids, packs their arguments and launches them.

#include "host/call.h"

#include <cstring>

#include "host/error.h"

namespace ck::host {
namespace {

constexpr std::int64_t max_blocks_yz = 65535;

std::array<std::uint32_t, 3> grid_of(const Launch& launch, const Values& values,
                                     std::int64_t max_blocks_x) {
  std::array<std::uint32_t, 3> grid;
  for (int axis = 0; axis < 3; ++axis) {
    const std::int64_t blocks = values[launch.grid[axis]];
    const std::int64_t limit = axis == 0 ? max_blocks_x : max_blocks_yz;
    if (blocks > limit) {
      fail(launch.name, " needs ", blocks, " blocks along ", "xyz"[axis], ", and the limit is ",
           limit, ". Split the input, or use ck.backend(\"xla\").");
    }
    grid[axis] = static_cast<std::uint32_t>(blocks);
  }
  return grid;
}

bool is_empty(const Launch& launch, const Values& values) {
  const auto [x, y, z] = launch.grid;
  return values[x] <= 0 || values[y] <= 0 || values[z] <= 0;
}

}  // namespace

Call::Call(const xla::ffi::Dictionary& attributes, DriverFor driver_for)
    : plan_(attributes), driver_(driver_for(plan_.target)), kernels_(plan_.launches.size()) {
  for (std::size_t i = 0; i < kernels_.size(); ++i) {
    kernels_[i].code = CodeObject::share(driver_, code_of(plan_.launches[i], attributes));
  }
  // A mismatch is an error only at the launch: a program may be compiled here to run elsewhere.
  for (int device : driver_.devices_in_use()) {
    if (driver_.runs(device, plan_.target)) load(device);
  }
}

void Call::load(int device) {
  for (std::size_t i = 0; i < kernels_.size(); ++i) kernel(i, device);
}

void* Call::kernel(std::size_t index, int device) {
  Kernel& kernel = kernels_[index];
  return kernel.handles.find_or_make(device, [&] {
    if (!driver_.runs(device, plan_.target)) {
      fail("this function was lowered for ", plan_.target, ", and the device is ",
           driver_.architecture(device), ". Lower or export it again for this device.");
    }
    return driver_.kernel(device, kernel.code->module(device), plan_.launches[index]);
  });
}

void Call::pack(const Launch& launch, const Values& values, std::byte* arguments) const {
  for (const TensorMap& map : launch.tensor_maps) {
    driver_.encode(map, values, arguments);
    arguments += tensor_map_bytes;
  }
  for (Slot slot : launch.scalars) {
    std::memcpy(arguments, &values[slot], sizeof values[slot]);
    arguments += sizeof values[slot];
  }
}

void Call::execute(const Queue& queue) {
  const Values values = plan_.evaluate(queue.buffers);
  const int device = driver_.current_device();
  driver_.begin(queue);
  for (std::size_t i = 0; i < kernels_.size(); ++i) {
    const Launch& launch = plan_.launches[i];
    if (is_empty(launch, values)) continue;
    void* const handle = kernel(i, device);
    const auto grid = grid_of(launch, values, driver_.max_blocks(launch.block));
    alignas(tensor_map_bytes) std::byte arguments[max_argument_bytes];
    pack(launch, values, arguments);
    driver_.launch(queue, handle, {launch, grid, arguments});
  }
}

}  // namespace ck::host
