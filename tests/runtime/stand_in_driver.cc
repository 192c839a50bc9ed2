// Stands in for libcuda. It has two devices, logs every call, and runs the toy kernel on the host.
// `stand_in_handler` lets XLA's CPU client call the CUDA handlers. For HIP, see tests/rocm.

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace {

constexpr int failure = 2;
void* const stream = reinterpret_cast<void*>(0x57);

std::string log_text, failing, returned_log;
int xla_device = 0, shared_limit = 48 * 1024;
std::intptr_t modules_loaded = 0;
thread_local int device = 0, outer_device = 0, capture_mode = 0, tensor_maps = 0;
XLA_FFI_Handler *instantiate, *execute;

template <class... Values>
int record(const char* name, const char* format, Values... values) {
  char details[256];
  std::snprintf(details, sizeof details, format, values...);
  log_text += std::string(name) + " " + details + "\n";
  return failing == name ? failure : 0;
}

template <class T>
int give(T* place, T value) {
  return *place = value, 0;
}

}  // namespace

extern "C" {

void stand_in_configure(int device, const char* failing_function) {
  xla_device = device;
  failing = failing_function;
}

const char* stand_in_take_log() {
  returned_log = std::move(log_text);
  log_text.clear();
  return returned_log.c_str();
}

void stand_in_wrap(XLA_FFI_Handler* first, XLA_FFI_Handler* second) {
  instantiate = first, execute = second;
}

// Does what XLA's GPU client would: makes a device current, and supplies a stream.
XLA_FFI_Error* stand_in_handler(XLA_FFI_CallFrame* frame) {
  if (frame->stage == XLA_FFI_ExecutionStage_INSTANTIATE) return instantiate(frame);
  if (frame->extension_start) return execute(frame);
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* arguments) -> XLA_FFI_Error* {
    return arguments->stream = stream, nullptr;
  };
  XLA_FFI_CallFrame on_gpu = *frame;
  on_gpu.api = &api;
  device = xla_device;
  return execute(&on_gpu);
}

struct LaunchConfig {
  unsigned sizes[7];
  void* queue;
  struct {
    unsigned id, padding, value[16];
  }* attributes;
  unsigned count;
};

int cuGetErrorName(int, const char** name) { return give(name, "CUDA_ERROR_OUT_OF_MEMORY"); }
int cuGetErrorString(int, const char** text) { return give(text, "out of memory"); }
int cuDeviceGetCount(int* count) { return give(count, 2); }
int cuDeviceGetAttribute(int* value, int which, int) { return give(value, which == 75 ? 9 : 0); }
int cuDevicePrimaryCtxGetState(int which, unsigned*, int* active) {
  return give(active, 1 - which);
}
int cuDevicePrimaryCtxRetain(std::intptr_t* context, int which) { return *context = which, 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxPushCurrent_v2(std::intptr_t context) {
  return outer_device = device, device = context, 0;
}
int cuCtxPopCurrent_v2(void*) { return give(&device, outer_device); }
int cuCtxGetDevice(int* current) { return give(current, device); }
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int cuFuncGetAttribute(int* value, int, void*) { return give(value, shared_limit); }

int cuFuncSetAttribute(void*, int attribute, int value) {
  if (attribute == 8) shared_limit = value;
  return record(__func__, "attribute=%d value=%d", attribute, value);
}

int cuModuleLoadData(std::intptr_t* module, const char* code) {
  *module = ++modules_loaded;
  return record(__func__, "module=%ld code=%.4s device=%d capture=%d", *module, code, device,
                capture_mode);
}

int cuModuleUnload(std::intptr_t module) {
  return record(__func__, "module=%ld device=%d", module, device);
}

int cuModuleGetFunction(std::intptr_t* function, std::intptr_t module, const char* name) {
  *function = module;
  return record(__func__, "module=%ld name=%s", module, name);
}

int cuTensorMapEncodeTiled(void* map, int element, unsigned rank, const float* address,
                           const std::uint64_t* sizes, const std::uint64_t* strides,
                           const unsigned* box, const unsigned*, int, int swizzle, int, int) {
  ++tensor_maps;
  return record(
      __func__,
      "aligned=%d element=%d rank=%u first=%g sizes=%lu,%lu stride=%lu box=%u,%u swizzle=%d",
      reinterpret_cast<std::uintptr_t>(map) % 128 == 0, element, rank, *address, sizes[0], sizes[1],
      strides[0], box[0], box[1], swizzle);
}

int cuTensorMapEncodeIm2col(void*, int, unsigned rank, const float*, const std::uint64_t* sizes,
                            const std::uint64_t* strides, const int* lower, const int* upper,
                            unsigned channels, unsigned windows, const unsigned* steps, int,
                            int swizzle, int, int) {
  ++tensor_maps;
  return record(__func__,
                "rank=%u images=%lu stride=%lu lower=%d,%d upper=%d,%d box=%u,%u "
                "steps=%u,%u,%u,%u swizzle=%d",
                rank, sizes[3], strides[2], lower[0], lower[1], upper[0], upper[1], channels,
                windows, steps[0], steps[1], steps[2], steps[3], swizzle);
}

int cuLaunchKernelEx(const LaunchConfig* config, std::intptr_t function, void** parameters,
                     void**) {
  for (unsigned i = 0; i < config->count; ++i) {
    record("attribute", "id=%u value=%u", config->attributes[i].id, config->attributes[i].value[0]);
  }
  struct {
    const float* x;
    float* y;
    std::int64_t count;
    double scale;
  } toy;
  std::memcpy(&toy, static_cast<char*>(parameters[0]) + 128 * tensor_maps, sizeof toy);
  tensor_maps = 0;
  for (std::int64_t i = 0; i < toy.count; ++i) toy.y[i] = toy.scale * toy.x[i] + 1;
  const unsigned* sizes = config->sizes;
  return record(__func__, "module=%ld grid=%u,%u,%u block=%u,%u,%u shared=%u stream=%p device=%d",
                function, sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6],
                config->queue, device);
}
}
