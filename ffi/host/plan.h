// The launches of one custom call, decoded from its attributes. `_runtime/call.py` encodes them.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ck::host {

inline constexpr std::int64_t format_version = 2;
inline constexpr std::size_t tensor_map_bytes = 128;
inline constexpr std::size_t max_tensor_rank = 5;
inline constexpr std::size_t max_argument_bytes = 4096;  // the limit of CUDA and of HIP

// The operands, then the results, of one execution.
struct Buffers {
  xla::ffi::RemainingArgs operands;
  xla::ffi::RemainingRets results;

  std::size_t size() const { return operands.size() + results.size(); }
  xla::ffi::AnyBuffer operator[](std::size_t index) const;
};

// One step of the plan's arithmetic. The operands of the binary steps are earlier steps.
struct Step {
  enum class Op : std::int64_t { constant, address, dim, add, sub, mul, div, min, max };
  Op op;
  std::int64_t left, right;
};

using Slot = std::size_t;                  // the position of a step
using Values = std::vector<std::int64_t>;  // the value of each step

struct TensorMap {
  Slot address;
  std::uint32_t element_bytes, swizzle_bytes;
  std::vector<Slot> sizes, byte_strides, box;
  // In im2col mode these have an item for each spatial axis, and a box is channels by pixels.
  std::vector<Slot> lower_corner, upper_corner, window_strides;

  bool is_im2col() const { return !window_strides.empty(); }
};

struct Launch {
  std::string name;
  std::size_t code_offset, code_bytes;  // in the attribute "code"
  std::array<Slot, 3> grid;
  std::uint32_t block, shared_bytes, cluster;
  bool overlaps;
  std::vector<TensorMap> tensor_maps;  // the argument struct holds these, and then
  std::vector<Slot> scalars;           // these, of 8 bytes each
};

struct Plan {
  explicit Plan(const xla::ffi::Dictionary& attributes);

  Values evaluate(const Buffers& buffers) const;

  std::string target;  // "sm_90", "gfx942", "emulate:gfx942", "x86-64-v3"
  std::vector<Step> steps;
  std::vector<Launch> launches;
};

// The code object of `launch`. It is valid for as long as `attributes` is.
std::string_view code_of(const Launch& launch, const xla::ffi::Dictionary& attributes);

// A launch with its sizes known and its argument struct packed.
struct Dispatch {
  const Launch& launch;
  std::array<std::uint32_t, 3> grid;
  void* arguments;
};

}  // namespace ck::host
