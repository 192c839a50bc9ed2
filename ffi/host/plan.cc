// Decodes a plan, and evaluates its sizes over the buffers of one execution.

#include "host/plan.h"

#include <algorithm>
#include <limits>

#include "host/error.h"

namespace ck::host {
namespace {

namespace ffi = xla::ffi;

template <class T>
T attribute(const ffi::Dictionary& attributes, std::string_view name) {
  ffi::ErrorOr<T> value = attributes.get<T>(name);
  if (value.has_error()) {
    fail("the custom call has no valid attribute '", name, "': ", value.error().message());
  }
  return *value;
}

void require_sound(bool condition) {
  if (!condition) fail("the custom call's plan is damaged; lower the function again");
}

// Reads the attribute "plan" word by word. A list is its length, then its items.
class Reader {
 public:
  explicit Reader(ffi::Span<const std::int64_t> words) : words_(words) {}

  bool finished() const { return position_ == words_.size(); }

  std::int64_t word() {
    require_sound(!finished());
    return words_[position_++];
  }

  std::uint32_t below(std::int64_t limit = std::numeric_limits<std::uint32_t>::max()) {
    const std::int64_t value = word();
    require_sound(0 <= value && value < limit);
    return static_cast<std::uint32_t>(value);
  }

  template <class ReadItem>
  auto list(ReadItem read_item) {
    std::vector<decltype(read_item())> items;
    for (std::uint32_t left = below(); left > 0; --left) items.push_back(read_item());
    return items;
  }

  std::vector<Slot> slots(std::size_t steps) {
    return list([&] { return Slot{below(steps)}; });
  }

 private:
  ffi::Span<const std::int64_t> words_;
  std::size_t position_ = 0;
};

Step read_step(Reader& reader, std::size_t position) {
  const auto op = static_cast<Step::Op>(reader.below(static_cast<int>(Step::Op::max) + 1));
  if (op < Step::Op::add) return {op, reader.word(), reader.word()};
  return {op, reader.below(position), reader.below(position)};
}

TensorMap read_tensor_map(Reader& reader, std::size_t steps, std::int64_t version) {
  TensorMap map;
  map.address = reader.below(steps);
  map.element_bytes = reader.below();
  map.swizzle_bytes = reader.below();
  for (auto* list : {&map.sizes, &map.byte_strides, &map.box}) *list = reader.slots(steps);
  const std::size_t rank = map.sizes.size();
  if (version >= 2) {
    const auto lists = {&map.lower_corner, &map.upper_corner, &map.window_strides};
    for (auto* list : lists) *list = reader.slots(steps);
    for (auto* list : lists) require_sound(list->size() == (map.is_im2col() ? rank - 2 : 0));
  }
  require_sound(rank <= max_tensor_rank && map.byte_strides.size() + 1 == rank &&
                map.box.size() == (map.is_im2col() ? 2 : rank));
  return map;
}

Launch read_launch(Reader& reader, std::size_t steps, std::int64_t version) {
  Launch launch;
  const auto name = reader.list([&] { return static_cast<char>(reader.below(128)); });
  launch.name.assign(name.begin(), name.end());
  launch.code_offset = reader.below();
  launch.code_bytes = reader.below();
  for (Slot& extent : launch.grid) extent = reader.below(steps);
  launch.block = reader.below();
  launch.shared_bytes = reader.below();
  launch.cluster = reader.below();
  launch.overlaps = reader.below(2);
  launch.tensor_maps = reader.list([&] { return read_tensor_map(reader, steps, version); });
  launch.scalars = reader.slots(steps);
  require_sound(launch.block > 0 && launch.cluster > 0);

  const std::size_t bytes =
      launch.tensor_maps.size() * tensor_map_bytes + launch.scalars.size() * sizeof(std::int64_t);
  if (bytes > max_argument_bytes) {
    fail(launch.name, " takes ", bytes, " bytes of arguments; the limit is ", max_argument_bytes);
  }
  return launch;
}

std::int64_t floor_divide(std::int64_t left, std::int64_t right) {
  if (right == 0) fail("a size of the plan divides by zero");
  return left / right - (left % right != 0 && (left < 0) != (right < 0));
}

std::int64_t value_of(const Step& step, const Buffers& buffers, const Values& values) {
  switch (step.op) {
    case Step::Op::constant:
      return step.left;
    case Step::Op::address:
      return reinterpret_cast<std::intptr_t>(buffers[step.left].untyped_data());
    case Step::Op::dim: {
      const auto shape = buffers[step.left].dimensions();
      require_sound(static_cast<std::size_t>(step.right) < shape.size());
      return shape[step.right];
    }
    case Step::Op::add:
      return values[step.left] + values[step.right];
    case Step::Op::sub:
      return values[step.left] - values[step.right];
    case Step::Op::mul:
      return values[step.left] * values[step.right];
    case Step::Op::div:
      return floor_divide(values[step.left], values[step.right]);
    case Step::Op::min:
      return std::min(values[step.left], values[step.right]);
    case Step::Op::max:
      return std::max(values[step.left], values[step.right]);
  }
  __builtin_unreachable();
}

}  // namespace

ffi::AnyBuffer Buffers::operator[](std::size_t index) const {
  require_sound(index < size());
  if (index < operands.size()) return *operands.get<ffi::AnyBuffer>(index);
  return **results.get<ffi::AnyBuffer>(index - operands.size());
}

Plan::Plan(const ffi::Dictionary& attributes) {
  const auto version = attribute<std::int64_t>(attributes, "version");
  if (version > format_version) {
    fail("the custom call has format version ", version, ", and this ck_jax reads up to version ",
         format_version, ". Upgrade ck_jax, or lower the function again with this one.");
  }
  target = attribute<std::string_view>(attributes, "architecture");
  Reader reader(attribute<ffi::Span<const std::int64_t>>(attributes, "plan"));
  std::size_t position = 0;
  steps = reader.list([&] { return read_step(reader, position++); });
  launches = reader.list([&] { return read_launch(reader, steps.size(), version); });
  require_sound(reader.finished());
}

Values Plan::evaluate(const Buffers& buffers) const {
  Values values;
  values.reserve(steps.size());
  for (const Step& step : steps) values.push_back(value_of(step, buffers, values));
  return values;
}

std::string_view code_of(const Launch& launch, const ffi::Dictionary& attributes) {
  const auto code = attribute<ffi::Span<const std::uint8_t>>(attributes, "code");
  require_sound(launch.code_offset + launch.code_bytes <= code.size());
  return {reinterpret_cast<const char*>(code.begin()) + launch.code_offset, launch.code_bytes};
}

}  // namespace ck::host
