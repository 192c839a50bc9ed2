// Threads, barriers and memory of a GPU emulated on the CPU. device.h describes the interface; the
// work is done in ffi/emulator, behind `Machine`, so that a kernel compiles quickly.

#pragma once

#include "arch/emulator_interface.h"
#include "arch/types.h"

#define CK_KERNEL(name, function, block, blocks_per_core)                               \
  extern "C" __attribute__((visibility("default"))) const ck::emulator::Kernel name = { \
      ck::wave_size, block, [](ck::emulator::Machine& machine, const void* arguments) { \
        using namespace ck;                                                             \
        native::machine = static_cast<native::Machine*>(&machine);                      \
        function(native::read_arguments<Problem>(arguments));                           \
      }};

namespace ck {
namespace native {

using Machine = Conditional<is_amd, emulator::Machine, emulator::HopperMachine>;

// One for each host thread, since several devices may run the same kernel at once.
static thread_local Machine* machine;

template <class Problem>
Problem read_arguments(const void* arguments) {
  Problem problem;
  if constexpr (!__is_empty(Problem)) __builtin_memcpy(&problem, arguments, sizeof problem);
  return problem;
}

// Gives every lane of the wave the `x` of all of them, as an array that lasts until this lane's
// next exchange or shuffle. Cross-lane and matrix instructions are emulated on top of this.
template <class T>
const T* exchange(const T& x) {
  static_assert(sizeof(T) <= emulator::max_exchange_bytes);
  return static_cast<const T*>(machine->exchange(&x, sizeof x));
}

}  // namespace native

inline int thread_index() { return native::machine->thread; }
inline int lane_index() { return thread_index() % wave_size; }
inline int block_index() { return native::machine->block[0]; }
inline int block_index_y() { return native::machine->block[1]; }
inline int block_index_z() { return native::machine->block[2]; }
inline int block_count() { return native::machine->blocks_along_x; }

inline void sync_block(int line = __builtin_LINE()) { native::machine->barrier(line); }
inline void sync_wave() { native::exchange(u8{}); }

#if defined(CK_NVIDIA_FAMILY)

// What only NVIDIA has, as nvidia.h describes it.
using emulator::SharedAddress;

inline SharedAddress shared_address(const void* pointer) {
  return native::machine->shared_address(pointer);
}

template <class T>
T& dynamic_shared() {
  return *static_cast<T*>(native::machine->dynamic_shared(sizeof(T)));
}

inline void copy_async(void* destination, const void* source, bool exists) {
  native::machine->start_copy(destination, exists ? source : nullptr);
}

inline void close_copy_group() { native::machine->close_copy_group(); }

template <int pending>
void await_copy_groups() {
  native::machine->await_copy_groups(pending);
}

inline void arrive_in_cluster() { native::machine->arrive_in_cluster(); }
inline void await_cluster() { native::machine->await_cluster(); }

#endif

template <class T>
T& shared() {
#if defined(CK_NVIDIA_FAMILY)
  if constexpr (sizeof(T) > 48 * 1024) return dynamic_shared<T>();
#endif
  static char key;
  return *static_cast<T*>(native::machine->shared(&key, sizeof(T)));
}

// Threads take turns, so a plain addition is atomic.
template <class T>
T atomic_add(T* address, T x) {
  native::machine->check(address, sizeof(T), emulator::Access::atomic);
  const T old = *address;
  *address = old + x;
  return old;
}

inline void await_previous_kernel() {
#if defined(CK_NVIDIA_FAMILY)
  native::machine->await_previous_kernel();
#endif
}

inline void release_next_kernel() {}
inline void prefetch_l2(const void*) {}
inline void sched_barrier() {}

namespace native {

template <int bytes>
using Piece = Conditional<bytes == 16, Vec<u64, 2>, Unsigned<bytes>>;

template <bool once, class P>
P load(const P* address) {
  machine->check(address, sizeof(P), emulator::Access::read);
  return *address;
}

template <class P>
void store(P* address, P x) {
  machine->check(address, sizeof(P), emulator::Access::write);
  *address = x;
}

inline u32 shuffle(u32 word, int lane) { return exchange(word)[lane & (wave_size - 1)]; }
inline u32 shuffle_xor(u32 word, int mask) { return shuffle(word, lane_index() ^ mask); }
inline u32 opaque(u32 word) { return word; }

}  // namespace native
}  // namespace ck
