// AMD's buffer loads. A wave holds a 64-bit base in a *resource*, in scalar registers, and each
// lane adds a 32-bit offset. So a loop that moves the base does no vector arithmetic on addresses.
//
//   BufferResource(base, is_empty)     both must be the same in all lanes
//   buffer_load<T>(resource, offset)   4, 8 or 16 aligned bytes, or zeros if out of range
//   wave_uniform(word)                 the first lane's, in a scalar register
//
// Offsets count bytes. All are out of range of an empty resource, and otherwise those from
// `out_of_range` on. No access may straddle that bound, since chips differ in what it then gives.
//
// CDNA 4 also has *direct loads*, which write shared memory and pass no register:
//
//   load_direct<is_first>(resource, offset, to)
//                                      16 bytes for each lane of a whole wave, laid from `to` on.
//                                      `is_first` marks a kernel's first tile: see buffer/amd.h
//   await_direct_loads<pending>()      until all but that many of this wave's latest have arrived
//   sync_shared()                      on any CDNA, a block's barrier that orders other accesses to
//                                      shared memory, and leaves direct loads in flight
//
// What a direct load writes may be touched only after its wait, and by other waves only after a
// barrier that follows the wait. The compiler guards neither. The emulator checks both.

#pragma once

#include "arch/device.h"

namespace ck {

constexpr u32 out_of_range = 1u << 31;

}  // namespace ck

#if defined(CK_AMD)
#include "arch/buffer/amd.h"
#elif defined(CK_EMULATED) && !defined(CK_NVIDIA_FAMILY)
#include "arch/buffer/emulated.h"
#else

// The declarations let a kernel name these in a discarded branch.
namespace ck {

class BufferResource {
 public:
  CK_DEVICE BufferResource(const void*, bool) {}
};

template <class T>
CK_DEVICE T buffer_load(const BufferResource& resource, u32 offset);
template <class T>
CK_DEVICE T wave_uniform(T word) {
  return word;
}
template <bool is_first, class T>
CK_DEVICE void load_direct(const BufferResource& resource, u32 offset, T* to);
template <int pending>
CK_DEVICE void await_direct_loads();
CK_DEVICE void sync_shared();

}  // namespace ck

#endif
