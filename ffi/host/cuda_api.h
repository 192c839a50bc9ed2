// The part of the CUDA driver API (12.0 and later) that ck_jax calls, declared without cuda.h.

#pragma once

#include <cstdint>
#include <string>

#include "host/shared_library.h"

namespace ck::host::cuda {

using Context = void*;
using Function = void*;
using Module = void*;
using Stream = void*;

enum DeviceAttribute { compute_capability_major = 75, compute_capability_minor = 76 };
enum FunctionAttribute { max_dynamic_shared_bytes = 8, non_portable_cluster_size_allowed = 14 };
enum CaptureMode { capture_relaxed = 2 };

enum TensorElement { element_u8 = 0, element_u16 = 1, element_u32 = 2, element_u64 = 4 };
enum TensorInterleave { interleave_none = 0 };
enum TensorSwizzle { swizzle_none = 0, swizzle_32 = 1, swizzle_64 = 2, swizzle_128 = 3 };
enum TensorPromotion { promote_l2_256 = 3 };
enum TensorFill { fill_zero = 0 };

struct LaunchAttribute {
  enum Id { cluster_dimension = 4, programmatic_stream_serialization = 6 } id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Api {
  template <class... Parameters>
  using Call = DriverFunction<Api, Parameters...>;

  explicit Api(void* library) : library(library) {}

  std::string describe(int status) const {
    const char* name = "an unknown error";
    const char* text = "";
    if (error_name.unchecked(status, &name) || error_string.unchecked(status, &text)) {
      return "error " + std::to_string(status);
    }
    return std::string(name) + " (" + text + ")";
  }

  void* const library;
  Call<int, const char**> error_name{this, "cuGetErrorName"};
  Call<int, const char**> error_string{this, "cuGetErrorString"};
  Call<int*> device_count{this, "cuDeviceGetCount"};
  Call<int*, DeviceAttribute, int> device_attribute{this, "cuDeviceGetAttribute"};
  Call<int, unsigned*, int*> primary_context_state{this, "cuDevicePrimaryCtxGetState"};
  Call<Context*, int> retain_primary_context{this, "cuDevicePrimaryCtxRetain"};
  Call<int> release_primary_context{this, "cuDevicePrimaryCtxRelease_v2"};
  Call<Context> push_context{this, "cuCtxPushCurrent_v2"};
  Call<Context*> pop_context{this, "cuCtxPopCurrent_v2"};
  Call<int*> context_device{this, "cuCtxGetDevice"};
  Call<CaptureMode*> exchange_capture_mode{this, "cuThreadExchangeStreamCaptureMode"};
  Call<Module*, const void*> load_module{this, "cuModuleLoadData"};
  Call<Module> unload_module{this, "cuModuleUnload"};
  Call<Function*, Module, const char*> module_function{this, "cuModuleGetFunction"};
  Call<int*, FunctionAttribute, Function> function_attribute{this, "cuFuncGetAttribute"};
  Call<Function, FunctionAttribute, int> set_function_attribute{this, "cuFuncSetAttribute"};
  Call<const LaunchConfig*, Function, void**, void**> launch{this, "cuLaunchKernelEx"};
  Call<void*, TensorElement, std::uint32_t, void*, const std::uint64_t*, const std::uint64_t*,
       const std::uint32_t*, const std::uint32_t*, TensorInterleave, TensorSwizzle, TensorPromotion,
       TensorFill>
      encode_tensor_map{this, "cuTensorMapEncodeTiled"};
  Call<void*, TensorElement, std::uint32_t, void*, const std::uint64_t*, const std::uint64_t*,
       const int*, const int*, std::uint32_t, std::uint32_t, const std::uint32_t*, TensorInterleave,
       TensorSwizzle, TensorPromotion, TensorFill>
      encode_im2col_map{this, "cuTensorMapEncodeIm2col"};
};

}  // namespace ck::host::cuda
