// The memory that a cluster may touch: the call's buffers, and each block's shared memory. A check
// that fails is a fault of the running thread.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "emulator/access_history.h"
#include "emulator/scheduler.h"

namespace ck::emulator {

class Memory {
 public:
  Memory(Scheduler& scheduler, const std::vector<Buffer>& buffers);

  // A block finds its shared memory full of 0xFF bytes, a NaN in most float types.
  void start_cluster();

  // The running block's object for `key`. All blocks have it at the same offset.
  void* shared(const void* key, std::size_t bytes);

  SharedAddress address_of(const void* pointer) const;
  std::byte* pointer_to(SharedAddress address) const { return arenas_[0].bytes + address; }

  // The counterpart of `address` in another block, which must still be running.
  SharedAddress in_block(int rank, SharedAddress address) const;

  // An address in terms of its object in shared memory, or of the nearest buffer.
  std::string locate(const void* address) const;

  // A thread's own access, to either kind of memory.
  void check(const void* address, int bytes, Access access);

  // A run of any length and alignment.
  void check_global(const char* what, const void* address, std::size_t bytes, Access access) const;

  // The two ends of an asynchronous access of up to 16 aligned bytes. No one may touch what is to
  // be written in between, or change what is to be read.
  void start_write(const char* what, SharedAddress address, int bytes);
  void finish_write(SharedAddress address, int bytes, Touch touch, const Clock& clock);
  void start_read(const char* what, SharedAddress address);
  void finish_read(SharedAddress address);

 private:
  static constexpr std::size_t capacity = 512 << 10, gap = 4096;

  struct Arena {
    alignas(1024) std::byte bytes[capacity];
  };

  struct Object {
    const void* key;
    std::size_t begin, end;
  };

  std::size_t offset_of(const void* pointer) const;
  bool is_shared(const void* pointer) const { return offset_of(pointer) / capacity < blocks_; }
  AccessHistory& history(SharedAddress address);
  AccessHistory& check_shared(const char* what, SharedAddress address, int bytes, Touch touch);
  [[noreturn]] void fail(const char* what, const void* address, std::size_t bytes,
                         const char* problem) const;

  Scheduler& scheduler_;
  const std::vector<Buffer>& buffers_;
  const std::size_t blocks_;
  std::unique_ptr<Arena[]> arenas_;
  std::vector<Object> objects_;
  std::vector<std::vector<AccessHistory>> histories_;  // of each block
};

// The swizzles of TMA and `wgmma` permute the 16-byte chunks in each `span` of 32, 64 or 128 bytes,
// by the address's bits from 7 on. A span of 16 permutes nothing.
inline SharedAddress swizzle(SharedAddress address, unsigned span) {
  return address ^ (address >> 3 & (span - 16));
}

}  // namespace ck::emulator
