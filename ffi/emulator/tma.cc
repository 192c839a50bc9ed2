#include "emulator/tma.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace ck::emulator {
namespace {

constexpr int chunk_bytes = 16;

using Position = std::array<std::int64_t, 5>;

// Where each row of a box begins in the tensor.
std::vector<Position> tiled_rows(const TensorMap& map, const Box& box) {
  Position at{};
  std::copy_n(box.origin, map.axes, at.begin());
  for (std::vector<Position> rows;;) {
    rows.push_back(at);
    int axis = 1;
    for (; axis < map.axes && ++at[axis] == std::int64_t{box.origin[axis]} + map.box[axis];
         ++axis) {
      at[axis] = box.origin[axis];
    }
    if (axis == map.axes) return rows;
  }
}

// A window's corner walks between the map's corners, and then on to the next image.
std::vector<Position> im2col_rows(const TensorMap& map, const Box& box) {
  const int spatial = map.axes - 2;
  Position corner{};
  std::copy_n(box.origin, map.axes, corner.begin());
  std::vector<Position> rows(map.box[1]);
  for (Position& row : rows) {
    row = corner;
    for (int i = 0; i < spatial; ++i) row[i + 1] += box.taps[i];
    int i = 0;
    for (; i < spatial; ++i) {
      corner[i + 1] += map.window_strides[i];
      if (corner[i + 1] < map.sizes[i + 1] + map.upper_corner[i]) break;
      corner[i + 1] = map.lower_corner[i];
    }
    if (i == spatial) ++corner[spatial + 1];
  }
  return rows;
}

}  // namespace

void Tma::check(const TensorMap& map, const Box& box, SharedAddress start) const {
  if (box.axes != map.axes || box.is_im2col != map.is_im2col()) {
    scheduler_.fail("its TMA instruction has other axes or another mode than the tensor map");
  }
  if (start % 128 != 0) scheduler_.fail("its box is not aligned to 128 bytes in shared memory");
  if (std::int64_t{box.origin[0]} * map.element_bytes % chunk_bytes != 0) {
    scheduler_.fail("its box begins at column ", box.origin[0], ", at no multiple of 16 bytes");
  }
  const int spatial = box.is_im2col ? map.axes - 2 : 0;
  for (int i = 0; i < spatial; ++i) {
    const int corner = box.origin[i + 1];
    if (corner < map.lower_corner[i] || corner >= map.sizes[i + 1] + map.upper_corner[i]) {
      scheduler_.fail("its first window, at ", corner, ", is outside the tensor map's corners");
    }
    if (box.taps[i] >> 16 / spatial) scheduler_.fail("its tap, ", box.taps[i], ", is too far");
  }
}

std::vector<Tma::Chunk> Tma::chunks_of(const Box& box, SharedAddress start, Access access) const {
  TensorMap map;
  std::memcpy(&map, box.map, sizeof map);
  check(map, box, start);
  const unsigned span = std::max<int>(map.swizzle_bytes, chunk_bytes);
  const std::int64_t tensor_row_bytes = map.sizes[0] * map.element_bytes;
  std::vector<Chunk> chunks;
  for (const Position& row : box.is_im2col ? im2col_rows(map, box) : tiled_rows(map, box)) {
    bool exists = true;
    std::int64_t offset = 0;
    for (int axis = 1; axis < map.axes && exists; ++axis) {
      exists = row[axis] >= 0 && row[axis] < map.sizes[axis];
      offset += row[axis] * map.byte_strides[axis - 1];
    }
    const std::int64_t first = row[0] * map.element_bytes;
    for (auto byte = first; byte < first + map.box[0] * map.element_bytes; byte += chunk_bytes) {
      Chunk chunk{swizzle(start + chunks.size() * chunk_bytes, span), nullptr, 0};
      if (exists && byte >= 0 && byte < tensor_row_bytes) {
        chunk.global = map.address + offset + byte;
        chunk.bytes = std::min<std::int64_t>(tensor_row_bytes - byte, chunk_bytes);
        memory_.check_global("TMA's copy", chunk.global, chunk.bytes, access);
      }
      chunks.push_back(chunk);
    }
  }
  return chunks;
}

void Tma::load(SharedAddress to, const Box& box, SharedAddress barrier, unsigned ranks) {
  for (int rank = 0; ranks >> rank; ++rank) {
    if (!(ranks >> rank & 1)) continue;
    auto chunks = chunks_of(box, memory_.in_block(rank, to), Access::read);
    for (const Chunk& chunk : chunks) memory_.start_write("TMA's write", chunk.shared, chunk_bytes);
    const int bytes = chunks.size() * chunk_bytes;
    const auto land = [this, chunks = std::move(chunks)](const Clock& clock) {
      for (const Chunk& chunk : chunks) {
        std::byte* shared = memory_.pointer_to(chunk.shared);
        std::memset(shared, 0, chunk_bytes);
        std::copy_n(chunk.global, chunk.bytes, shared);
        memory_.finish_write(chunk.shared, chunk_bytes, Touch::async_write, clock);
      }
    };
    barriers_.start_transaction(memory_.in_block(rank, barrier), bytes, land);
  }
}

void Tma::store(const Box& box, SharedAddress from) {
  if (*std::min_element(box.origin, box.origin + box.axes) < 0) {
    scheduler_.fail("its TMA store begins at a negative coordinate");
  }
  auto chunks = chunks_of(box, from, Access::write);
  for (const Chunk& chunk : chunks) memory_.start_read("TMA's read", chunk.shared);
  stores().start([this, chunks = std::move(chunks)] {
    for (const Chunk& chunk : chunks) {
      std::copy_n(memory_.pointer_to(chunk.shared), chunk.bytes, chunk.global);
      memory_.finish_read(chunk.shared);
    }
  });
}

void Tma::end_thread() {
  if (!stores().is_idle()) scheduler_.fail("it ends before its TMA store: a wait is missing");
}

}  // namespace ck::emulator
