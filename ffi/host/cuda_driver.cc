// Loads and launches kernels on NVIDIA GPUs, in the primary contexts that XLA uses too.

#include "host/cuda_api.h"
#include "host/gpu_driver.h"

namespace ck::host {
namespace {

using namespace cuda;

constexpr std::uint32_t max_portable_cluster = 8;

void* find_library() { return find_loaded({"libcuda.so.1"}); }

const Api& api() {
  static const Api* const api = [] {
    void* library = find_library();
    if (!library) fail("the CUDA driver, libcuda.so.1, is not loaded");
    return new Api(library);
  }();
  return *api;
}

class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    Context context;
    api().retain_primary_context(&context, device);
    api().push_context(context);
    api().exchange_capture_mode(&mode_);
  }

  ~DeviceScope() {
    Context context;
    api().exchange_capture_mode.unchecked(&mode_);
    api().pop_context.unchecked(&context);
    api().release_primary_context.unchecked(device_);
  }

 private:
  int device_;
  CaptureMode mode_ = capture_relaxed;
};

int device_attribute(DeviceAttribute attribute, int device) {
  int value;
  api().device_attribute(&value, attribute, device);
  return value;
}

TensorElement element_of(std::uint32_t bytes) {
  if (bytes == 1) return element_u8;
  if (bytes == 2) return element_u16;
  if (bytes == 4) return element_u32;
  if (bytes == 8) return element_u64;
  fail("a tensor map cannot have elements of ", bytes, " bytes");
}

TensorSwizzle swizzle_of(std::uint32_t bytes) {
  if (bytes == 0) return swizzle_none;
  if (bytes == 32) return swizzle_32;
  if (bytes == 64) return swizzle_64;
  if (bytes == 128) return swizzle_128;
  fail("a tensor map cannot have a swizzle of ", bytes, " bytes");
}

template <class T>
std::array<T, max_tensor_rank> values_at(const std::vector<Slot>& slots, const Values& values) {
  std::array<T, max_tensor_rank> items = {};
  for (std::size_t i = 0; i < slots.size(); ++i) items[i] = static_cast<T>(values[slots[i]]);
  return items;
}

class CudaDriver final : public GpuDriver<api, DeviceScope> {
 public:
  int current_device() override {
    int device;
    api().context_device(&device);
    return device;
  }

  std::vector<int> devices_in_use() override {
    std::vector<int> devices;
    int count = 0;
    if (!find_library() || api().device_count.unchecked(&count)) return devices;
    for (int device = 0; device < count; ++device) {
      unsigned flags;
      int active;
      api().primary_context_state(device, &flags, &active);
      if (active) devices.push_back(device);
    }
    return devices;
  }

  std::string architecture(int device) override {
    return "sm_" + std::to_string(device_attribute(compute_capability_major, device)) +
           std::to_string(device_attribute(compute_capability_minor, device));
  }

  std::int64_t max_blocks(std::uint32_t) override { return INT32_MAX; }

  void permit(Function function, const Launch& launch) override {
    // Call sites share the function, so its limit is only ever raised.
    int limit;
    api().function_attribute(&limit, max_dynamic_shared_bytes, function);
    if (launch.shared_bytes > static_cast<std::uint32_t>(limit)) {
      api().set_function_attribute(function, max_dynamic_shared_bytes, launch.shared_bytes);
    }
    if (launch.cluster > max_portable_cluster) {
      api().set_function_attribute(function, non_portable_cluster_size_allowed, 1);
    }
  }

  void encode(const TensorMap& map, const Values& values, std::byte* descriptor) override {
    const auto sizes = values_at<std::uint64_t>(map.sizes, values);
    const auto byte_strides = values_at<std::uint64_t>(map.byte_strides, values);
    const auto box = values_at<std::uint32_t>(map.box, values);
    const auto address = reinterpret_cast<void*>(values[map.address]);
    const TensorElement element = element_of(map.element_bytes);
    const TensorSwizzle swizzle = swizzle_of(map.swizzle_bytes);
    std::uint32_t element_strides[max_tensor_rank] = {1, 1, 1, 1, 1};
    if (!map.is_im2col()) {
      return api().encode_tensor_map(descriptor, element, map.sizes.size(), address, sizes.data(),
                                     byte_strides.data(), box.data(), element_strides,
                                     interleave_none, swizzle, promote_l2_256, fill_zero);
    }
    for (std::size_t axis = 0; axis < map.window_strides.size(); ++axis) {
      element_strides[axis + 1] = values[map.window_strides[axis]];
    }
    const auto lower = values_at<int>(map.lower_corner, values);
    const auto upper = values_at<int>(map.upper_corner, values);
    api().encode_im2col_map(descriptor, element, map.sizes.size(), address, sizes.data(),
                            byte_strides.data(), lower.data(), upper.data(), box[0], box[1],
                            element_strides, interleave_none, swizzle, promote_l2_256, fill_zero);
  }

  void launch(const Queue& queue, void* kernel, const Dispatch& dispatch) override {
    const Launch& launch = dispatch.launch;
    const auto [x, y, z] = dispatch.grid;
    LaunchAttribute attributes[2];
    unsigned count = 0;
    if (launch.cluster > 1) {
      attributes[count++] = {LaunchAttribute::cluster_dimension, {launch.cluster, 1, 1}};
    }
    if (launch.overlaps) {
      attributes[count++] = {LaunchAttribute::programmatic_stream_serialization, {1}};
    }
    const LaunchConfig config{{x, y, z},    {launch.block, 1, 1}, launch.shared_bytes,
                              queue.stream, attributes,           count};
    void* parameters[] = {dispatch.arguments};
    api().launch(&config, kernel, parameters, nullptr);
  }
};

}  // namespace

Driver& cuda_driver() {
  static CudaDriver driver;
  return driver;
}

}  // namespace ck::host
