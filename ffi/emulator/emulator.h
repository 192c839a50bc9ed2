// Runs a GPU kernel on the CPU, lane by lane, and checks its memory accesses and barriers.
//
// The kernel is the device source, compiled by the host's compiler with CK_EMULATED into a shared
// object. Both functions may be called from several threads at once.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ck::emulator {

// One array of the custom call. An operand that shares its memory with a result appears twice.
struct Buffer {
  void* address;
  std::size_t bytes;
  bool writable;  // results and scratch are; operands are not
};

struct Launch {
  void* library;  // from dlopen
  std::string name;
  std::array<std::uint32_t, 3> grid;
  std::uint32_t block;
  std::size_t shared_bytes;   // dynamic shared memory
  const void* arguments;      // the kernel's one struct; it needs no alignment
  std::uint32_t cluster = 1;  // blocks along x
};

// Fills the results that alias no operand with 0xFF bytes, a NaN in most float types, so that an
// element which no thread writes shows. Call it once, before the first launch of a custom call.
void poison_results(const std::vector<Buffer>& buffers);

// Runs every block on the calling thread. Returns the first fault, if there is one.
std::optional<std::string> run(const Launch& launch, const std::vector<Buffer>& buffers);

}  // namespace ck::emulator
