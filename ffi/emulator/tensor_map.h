// The emulator's form of a TMA descriptor, and the limits within which CUDA's driver makes one.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ck::emulator {

// The arguments of cuTensorMapEncodeTiled, or with `window_strides` of cuTensorMapEncodeIm2col.
struct TensorMapRequest {
  std::int64_t address, element_bytes, swizzle_bytes;
  std::vector<std::int64_t> sizes, byte_strides, box, lower_corner, upper_corner, window_strides;
};

struct TensorMap {
  std::byte* address;
  std::int64_t sizes[5], byte_strides[4];  // the first axis has no stride
  std::int16_t box[5], lower_corner[3], upper_corner[3];
  std::uint8_t window_strides[3], axes, element_bytes, swizzle_bytes;

  bool is_im2col() const { return window_strides[0] != 0; }
};
static_assert(sizeof(TensorMap) <= 128);

// Writes a `TensorMap` at `descriptor`, or returns why it cannot.
std::optional<std::string> encode(const TensorMapRequest& request, std::byte* descriptor);

}  // namespace ck::emulator
