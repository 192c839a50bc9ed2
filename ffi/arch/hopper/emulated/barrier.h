// The instructions of hopper/barrier.h on the emulator.

#pragma once

#include "arch/device.h"

namespace ck::hopper {

inline void Barrier::initialize(int arrivals) const {
  native::machine->mbarriers->initialize(address, arrivals);
}

inline void Barrier::arrive() const { arrive_expecting(0); }

inline void Barrier::arrive_expecting(int copied_bytes) const {
  native::machine->mbarriers->arrive(address, native::machine->rank, copied_bytes);
}

inline void Barrier::arrive_after_copies() const {
  native::machine->mbarriers->arrive_after_copies(address);
}

inline void Barrier::arrive_in(int rank) const {
  native::machine->mbarriers->arrive(address, rank, 0);
}

inline void Barrier::wait(int parity) const { native::machine->mbarriers->wait(address, parity); }

template <int N>
void send_words(int rank, SharedAddress to, const Vec<u32, N>& words, Barrier arrived) {
  native::machine->mbarriers->send(to, rank, &words, sizeof words, arrived.address);
}

inline void copy_async_to_stage(SharedAddress to, const void* from, bool exists) {
  copy_async(native::machine->shared_pointer(to), from, exists);
}

inline void fence_barrier_init() {}

inline void sync_cluster() {
  sync_wave();
  arrive_in_cluster();
  await_cluster();
}

template <int Threads>
void sync_named_barrier(int name) {
  native::machine->named_barrier(name, Threads, true);
}

template <int Threads>
void arrive_at_named_barrier(int name) {
  native::machine->named_barrier(name, Threads, false);
}

inline bool elect_lane() {
  sync_wave();
  return lane_index() == 0;
}

template <int PerThread>
void shrink_registers() {
  sync_wave();
}

template <int PerThread>
void grow_registers() {
  sync_wave();
}

}  // namespace ck::hopper
