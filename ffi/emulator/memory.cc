#include "emulator/memory.h"

#include <algorithm>
#include <cstring>

namespace ck::emulator {
namespace {

AccessHistory::Mask mask_of(SharedAddress address, int bytes) {
  return ((1u << bytes) - 1) << address % AccessHistory::bytes;
}

std::ptrdiff_t offset_in(const Buffer& buffer, const void* address) {
  return reinterpret_cast<std::intptr_t>(address) - reinterpret_cast<std::intptr_t>(buffer.address);
}

}  // namespace

Memory::Memory(Scheduler& scheduler, const std::vector<Buffer>& buffers)
    : scheduler_(scheduler),
      buffers_(buffers),
      blocks_(scheduler.blocks()),
      arenas_(new Arena[blocks_]),
      histories_(blocks_) {}

void Memory::start_cluster() {
  if (objects_.empty()) return;
  for (std::size_t rank = 0; rank < blocks_; ++rank) {
    std::memset(arenas_[rank].bytes, 0xFF, objects_.back().end);
    for (AccessHistory& history : histories_[rank]) history.clear();
  }
}

void* Memory::shared(const void* key, std::size_t bytes) {
  std::byte* own = arenas_[scheduler_.rank()].bytes;
  for (const Object& object : objects_) {
    if (object.key == key) return own + object.begin;
  }
  // Objects lie apart, so that an access beyond one does not land in the next.
  const std::size_t used = objects_.empty() ? 0 : objects_.back().end;
  const std::size_t begin = (used / gap + 2) * gap, end = begin + bytes;
  if (end + gap > capacity) scheduler_.fail("it asks for more shared memory than any GPU has");
  objects_.push_back({key, begin, end});
  for (std::size_t rank = 0; rank < blocks_; ++rank) {
    std::memset(arenas_[rank].bytes + begin, 0xFF, bytes);
    histories_[rank].resize(end / AccessHistory::bytes + 1);
  }
  return own + begin;
}

SharedAddress Memory::address_of(const void* pointer) const {
  if (!is_shared(pointer)) scheduler_.fail("it takes ", locate(pointer), " for shared memory");
  return offset_of(pointer);
}

SharedAddress Memory::in_block(int rank, SharedAddress address) const {
  if (std::size_t(rank) >= blocks_) scheduler_.fail("its cluster has no block of rank ", rank);
  if (scheduler_.has_ended(rank)) {
    scheduler_.fail("it reaches into the block of rank ", rank, ", which has ended");
  }
  return rank * capacity + address % capacity;
}

void Memory::check(const void* address, int bytes, Access access) {
  const char* what = access == Access::read ? "the read" : "the write";
  if (is_shared(address)) {
    // Like reads, atomic updates may overlap one another but no plain write.
    const Touch touch = access == Access::write ? Touch::write : Touch::read;
    const SharedAddress at = offset_of(address);
    return check_shared(what, at, bytes, touch)
        .record(mask_of(at, bytes), touch, scheduler_.clock());
  }
  if (reinterpret_cast<std::uintptr_t>(address) & (bytes - 1)) {
    fail(what, address, bytes, "is misaligned");
  }
  check_global(what, address, bytes, access);
}

void Memory::check_global(const char* what, const void* address, std::size_t bytes,
                          Access access) const {
  const char* problem = "is out of bounds";
  for (const Buffer& buffer : buffers_) {
    const std::ptrdiff_t offset = offset_in(buffer, address);
    if (offset < 0 || offset + bytes > buffer.bytes) continue;
    if (buffer.writable || access == Access::read) return;
    problem = "changes an operand";
  }
  if (!scheduler_.is_on_stack(address)) fail(what, address, bytes, problem);
}

void Memory::start_write(const char* what, SharedAddress address, int bytes) {
  check_shared(what, address, bytes, Touch::write).in_flight |= mask_of(address, bytes);
}

void Memory::finish_write(SharedAddress address, int bytes, Touch touch, const Clock& clock) {
  history(address).in_flight &= ~mask_of(address, bytes);
  history(address).record(mask_of(address, bytes), touch, clock);
}

void Memory::start_read(const char* what, SharedAddress address) {
  ++check_shared(what, address, AccessHistory::bytes, Touch::async_read).pending_reads;
}

void Memory::finish_read(SharedAddress address) {
  --history(address).pending_reads;
  history(address).record(mask_of(address, AccessHistory::bytes), Touch::read, scheduler_.clock());
}

std::size_t Memory::offset_of(const void* pointer) const {
  return reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(&arenas_[0]);
}

AccessHistory& Memory::history(SharedAddress address) {
  return histories_[address / capacity][address % capacity / AccessHistory::bytes];
}

AccessHistory& Memory::check_shared(const char* what, SharedAddress address, int bytes,
                                    Touch touch) {
  const auto holds = [&, offset = address % capacity](const Object& object) {
    return offset >= object.begin && offset + bytes <= object.end;
  };
  if (address & (bytes - 1)) fail(what, pointer_to(address), bytes, "is misaligned");
  if (address / capacity >= blocks_ || std::none_of(objects_.begin(), objects_.end(), holds)) {
    fail(what, pointer_to(address), bytes, "is out of bounds");
  }
  AccessHistory& found = history(address);
  const char* problem = found.find_problem(mask_of(address, bytes), touch, scheduler_.clock());
  if (problem) fail(what, pointer_to(address), bytes, problem);
  return found;
}

std::string Memory::locate(const void* address) const {
  if (is_shared(address)) {
    const std::size_t offset = offset_of(address) % capacity;
    for (const Object& object : objects_) {
      if (offset < object.begin || offset >= object.end) continue;
      return text("offset ", offset - object.begin, " of ", object.end - object.begin,
                  " bytes of shared memory");
    }
    return "shared memory";
  }
  if (buffers_.empty()) return "no buffer";
  const auto distance = [&](const Buffer& buffer) {
    const std::ptrdiff_t offset = offset_in(buffer, address);
    return std::max({-offset, offset - std::ptrdiff_t(buffer.bytes), std::ptrdiff_t{0}});
  };
  const auto nearest =
      std::min_element(buffers_.begin(), buffers_.end(),
                       [&](const Buffer& a, const Buffer& b) { return distance(a) < distance(b); });
  return text("offset ", offset_in(*nearest, address), " of buffer ", nearest - buffers_.begin(),
              ", which has ", nearest->bytes, " bytes");
}

void Memory::fail(const char* what, const void* address, std::size_t bytes,
                  const char* problem) const {
  scheduler_.fail(what, " of ", bytes, " bytes at ", address, " (", locate(address), ") ", problem);
}

}  // namespace ck::emulator
