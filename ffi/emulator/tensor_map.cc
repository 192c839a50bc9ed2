#include "emulator/tensor_map.h"

#include <algorithm>
#include <cstring>

namespace ck::emulator {
namespace {

using Numbers = std::vector<std::int64_t>;

bool are_within(const Numbers& numbers, std::int64_t low, std::int64_t high) {
  return std::all_of(numbers.begin(), numbers.end(), [=](auto x) { return low <= x && x <= high; });
}

bool is_one_of(std::int64_t x, const Numbers& numbers) {
  return std::count(numbers.begin(), numbers.end(), x) > 0;
}

const char* find_im2col_problem(const TensorMapRequest& map) {
  const int spatial = map.sizes.size() - 2;
  if (spatial < 1) return "im2col needs 3 to 5 axes";
  const int reach = 1 << (16 / spatial - 1);
  if (!are_within(map.lower_corner, -reach, reach - 1) ||
      !are_within(map.upper_corner, -reach, reach - 1)) {
    return "a corner is out of range";
  }
  for (int i = 0; i < spatial; ++i) {
    if (map.sizes[i + 1] + map.upper_corner[i] <= map.lower_corner[i]) return "it has no windows";
  }
  if (!are_within(map.window_strides, 1, 8)) return "a window's stride is not 1 to 8";
  if (!are_within({map.box[0]}, 1, 256)) return "a box does not have 1 to 256 channels";
  if (!are_within({map.box[1]}, 1, 1024)) return "a box does not have 1 to 1024 pixels";
  return nullptr;
}

const char* find_problem(const TensorMapRequest& map) {
  if (map.sizes.empty() || map.sizes.size() > 5) return "it does not have 1 to 5 axes";
  if (!is_one_of(map.element_bytes, {1, 2, 4, 8})) return "an element is not 1, 2, 4 or 8 bytes";
  if (!is_one_of(map.swizzle_bytes, {0, 32, 64, 128})) return "its swizzle is not 32, 64 or 128";
  if (map.address % 16 != 0) return "its address is no multiple of 16";
  if (!are_within(map.sizes, 1, 1LL << 32)) return "a size is not 1 to 2^32";
  if (!are_within(map.byte_strides, 0, (1LL << 40) - 1)) return "a stride is not below 2^40";
  for (std::int64_t stride : map.byte_strides) {
    if (stride % 16 != 0) return "a stride is no multiple of 16 bytes";
  }
  const std::int64_t row_bytes = map.box[0] * map.element_bytes;
  if (row_bytes % 16 != 0) return "a box's rows are no multiple of 16 bytes";
  if (map.swizzle_bytes != 0 && row_bytes != map.swizzle_bytes) {
    return row_bytes > map.swizzle_bytes ? "a box's rows are longer than its swizzle"
                                         : "rows shorter than their swizzle are not emulated";
  }
  if (!map.window_strides.empty()) return find_im2col_problem(map);
  return are_within(map.box, 1, 256) ? nullptr : "a side of its box is not 1 to 256";
}

}  // namespace

std::optional<std::string> encode(const TensorMapRequest& request, std::byte* descriptor) {
  if (const char* problem = find_problem(request)) return problem;
  TensorMap map{};
  map.address = reinterpret_cast<std::byte*>(request.address);
  map.axes = request.sizes.size();
  map.element_bytes = request.element_bytes;
  map.swizzle_bytes = request.swizzle_bytes;
  const auto copy = [](const Numbers& from, auto* to) { std::copy(from.begin(), from.end(), to); };
  copy(request.sizes, map.sizes);
  copy(request.byte_strides, map.byte_strides);
  copy(request.box, map.box);
  copy(request.lower_corner, map.lower_corner);
  copy(request.upper_corner, map.upper_corner);
  copy(request.window_strides, map.window_strides);
  std::memcpy(descriptor, &map, sizeof map);
  return std::nullopt;
}

}  // namespace ck::emulator
