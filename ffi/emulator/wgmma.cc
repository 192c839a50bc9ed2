// The layouts are those of the PTX ISA, spelled out here a second time on purpose: a kernel with a
// wrong index must fail.

#include "emulator/wgmma.h"

#include <algorithm>
#include <cstring>

namespace ck::emulator {
namespace {

constexpr int warp_rows = 16, group_warps = 4, depth_bytes = 32, chunk_bytes = 16;
constexpr std::uint32_t garbage = 0xFFFFFFFF;

struct Descriptor {
  explicit Descriptor(std::uint64_t bits)
      : start((bits & 0x3FFF) * 16),
        leading((bits >> 16 & 0x3FFF) * 16),
        stride((bits >> 32 & 0x3FFF) * 16),
        span(bits >> 62 == 0 ? 16 : 256 >> (bits >> 62)) {}

  static bool has_other_fields(std::uint64_t bits) { return bits & 0x3FFFC000C000C000; }

  // Where K runs along the rows: one half of a line's 32 bytes.
  SharedAddress along_k(int line, int half) const {
    const unsigned across = half * (span == 16 ? leading : 16);
    return swizzle(start + line / 8 * stride + line % 8 * span + across, span);
  }

  // Otherwise: the eight lines from `line` on, at one k.
  SharedAddress across_k(int line, int k) const {
    const unsigned byte = 2 * line;
    const unsigned to_next_lines = span == 16 ? stride : leading;
    const unsigned to_next_k = span == 16 ? leading : stride;
    return swizzle(
        start + byte / span * to_next_lines + byte % span + k / 8 * to_next_k + k % 8 * span, span);
  }

  unsigned start, leading, stride, span;
};

template <class To, class From>
To bit_cast(From x) {
  To y;
  std::memcpy(&y, &x, sizeof y);
  return y;
}

}  // namespace

void Wgmma::check_agreement(const Product* of_lanes) {
  const auto signature = [](const Product& product) {
    return Signature{product.a.descriptor, product.b.descriptor, std::uint64_t(product.columns)};
  };
  auto& of_warpgroup =
      warps_[scheduler_.wave() - scheduler_.wave_in_block() % group_warps].of_warpgroup;
  const std::size_t number = warp().started++;
  if (number == of_warpgroup.size()) of_warpgroup.push_back(signature(of_lanes[0]));
  for (int lane = 0; lane < lanes; ++lane) {
    if (signature(of_lanes[lane]) == of_warpgroup[number]) continue;
    scheduler_.fail("the threads of its warpgroup differ in the descriptors of a wgmma");
  }
}

// The chunks are in the order in which `read` takes them.
std::vector<SharedAddress> Wgmma::start_reads(const Factor& factor, int first_line, int lines) {
  if (Descriptor::has_other_fields(factor.descriptor)) {
    scheduler_.fail(
        "a wgmma descriptor has reserved bits, or a base offset, which is not emulated");
  }
  const Descriptor descriptor(factor.descriptor);
  const SharedAddress base = memory_.in_block(scheduler_.rank(), 0);
  std::vector<SharedAddress> chunks(2 * lines);
  for (int i = 0; i < 2 * lines; ++i) {
    chunks[i] = base + (factor.is_along_k ? descriptor.along_k(first_line + i / 2, i % 2)
                                          : descriptor.across_k(first_line + i / 16 * 8, i % 16));
    memory_.start_read("wgmma's read", chunks[i]);
  }
  return chunks;
}

// The result's fastest axis is the lines.
std::vector<float> Wgmma::read(const Factor& factor, const std::vector<SharedAddress>& chunks) {
  const int lines = chunks.size() / 2, run = chunk_bytes / factor.element_bytes;
  std::vector<float> values(2 * run * lines);
  for (int i = 0; i < 2 * lines; ++i) {
    float wide[chunk_bytes];
    factor.widen(memory_.pointer_to(chunks[i]), wide);
    memory_.finish_read(chunks[i]);
    for (int e = 0; e < run; ++e) {
      const int line = factor.is_along_k ? i / 2 : i / 16 * 8 + e;
      const int k = factor.is_along_k ? i % 2 * run + e : i % 16;
      values[k * lines + line] = wide[e];
    }
  }
  return values;
}

// Register r of lane l holds word l % 4 + 4 (r / 2) of row l / 4 + 8 (r % 2).
std::vector<float> Wgmma::read_registers(const Instruction& instruction) const {
  const int run = 4 / instruction.of_lanes[0].a.element_bytes;
  std::vector<float> values(8 * run * warp_rows);
  for (int lane = 0; lane < lanes; ++lane) {
    const Factor& factor = instruction.of_lanes[lane].a;
    if (std::memcmp(factor.registers, &instruction.a_registers[lane], chunk_bytes) != 0) {
      scheduler_.fail("the registers of A change, or go out of scope, before wgmma's wait");
    }
    float wide[chunk_bytes];
    factor.widen(factor.registers, wide);
    for (int i = 0; i < 4 * run; ++i) {
      const int r = i / run, k = (lane % 4 + 4 * (r / 2)) * run + i % run;
      values[k * warp_rows + lane / 4 + 8 * (r % 2)] = wide[i];
    }
  }
  return values;
}

void Wgmma::take_sums(const Product* of_lanes) {
  const std::size_t count = of_lanes[0].columns / 2;
  Sums& sums = warp().sums[of_lanes[0].sums];
  if (sums.products++ > 0) {
    if (sums.words.size() == lanes * count) return;
    scheduler_.fail("products of two widths share their sums: a wait is missing");
  }
  if (!warp().is_fenced) scheduler_.fail("it starts a wgmma on new sums with no wgmma.fence");
  for (int lane = 0; lane < lanes; ++lane) {
    auto* registers = static_cast<std::uint32_t*>(of_lanes[lane].sums);
    sums.words.insert(sums.words.end(), registers, registers + count);
    std::fill_n(registers, count, garbage);
  }
}

void Wgmma::start(const Product* of_lanes) {
  check_agreement(of_lanes);
  take_sums(of_lanes);
  const auto& [a, b, sums, columns, is_integer, adds] = of_lanes[0];
  Instruction instruction{};
  std::copy_n(of_lanes, lanes, instruction.of_lanes.begin());
  instruction.is_discarded = warp().discards;
  if (!instruction.is_discarded) {
    for (int lane = 0; lane < lanes && a.registers; ++lane) {
      std::memcpy(&instruction.a_registers[lane], of_lanes[lane].a.registers, chunk_bytes);
    }
    const int first_row = scheduler_.wave_in_block() % group_warps * warp_rows;
    if (!a.registers) instruction.a_chunks = start_reads(a, first_row, warp_rows);
    instruction.b_chunks = start_reads(b, 0, columns);
  }
  warp().queue.start([this, instruction = std::move(instruction)] { finish(instruction); });
}

// Sum i of lane l is that of row l / 4 + 8 (i / 2 % 2), and column 8 (i / 4) + 2 (l % 4) + i % 2.
// A float holds the sum of 32 products of bytes exactly.
void Wgmma::multiply(const Instruction& instruction, Sums& sums) {
  const Product& product = instruction.of_lanes[0];
  const auto a =
      product.a.registers ? read_registers(instruction) : read(product.a, instruction.a_chunks);
  const auto b = read(product.b, instruction.b_chunks);
  const int columns = product.columns, depth = depth_bytes / product.a.element_bytes;
  for (int row = 0; row < warp_rows; ++row) {
    for (int first = 0; first < columns; first += 8) {
      float dots[8] = {};
      for (int k = 0; k < depth; ++k) {
        for (int j = 0; j < 8; ++j) dots[j] += a[k * warp_rows + row] * b[k * columns + first + j];
      }
      for (int j = 0; j < 8; ++j) {
        const int lane = row % 8 * 4 + j / 2, i = first / 2 + row / 8 * 2 + j % 2;
        std::uint32_t& sum = sums.words[lane * (columns / 2) + i];
        if (!instruction.of_lanes[lane].adds) sum = 0;
        sum = product.is_integer ? sum + std::int32_t(dots[j])
                                 : bit_cast<std::uint32_t>(bit_cast<float>(sum) + dots[j]);
      }
    }
  }
}

void Wgmma::finish(const Instruction& instruction) {
  const void* key = instruction.of_lanes[0].sums;
  Sums& sums = warp().sums[key];
  if (instruction.is_discarded) {
    std::fill(sums.words.begin(), sums.words.end(), garbage);
  } else {
    multiply(instruction, sums);
  }
  if (--sums.products > 0) return;
  const int count = sums.words.size() / lanes;
  for (int lane = 0; lane < lanes; ++lane) {
    auto* registers = static_cast<std::uint32_t*>(instruction.of_lanes[lane].sums);
    if (std::count(registers, registers + count, garbage) != count) {
      scheduler_.fail("the sums' registers change, or go out of scope, before wgmma's wait");
    }
    std::copy_n(&sums.words[lane * count], count, registers);
  }
  warp().sums.erase(key);
}

void Wgmma::commit() {
  warp().queue.close_group();
  warp().discards = false;
}

void Wgmma::await(int pending) {
  warp().queue.await_groups(pending);
  warp().is_fenced = false;
}

void Wgmma::end_thread() {
  if (!warp().queue.is_idle()) scheduler_.fail("it ends before its wgmma: a wait is missing");
}

}  // namespace ck::emulator
