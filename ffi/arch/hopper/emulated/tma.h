// The instructions of hopper/tma.h on the emulator.

#pragma once

#include "arch/hopper/barrier.h"

namespace ck::hopper {

template <bool Multicast>
void start_load(SharedAddress to, const emulator::Box& box, Barrier arrived, u16 ranks) {
  native::machine->tma->load(to, box, arrived.address,
                             Multicast ? ranks : 1 << native::machine->rank);
}

inline void prefetch_tensor_map(const TensorMap&) {}

template <bool Multicast = false>
void tma_load(SharedAddress to, const TensorMap& map, BoxOrigin at, Barrier arrived,
              u16 ranks = 0) {
  start_load<Multicast>(to, {&map, 3, {at.column, at.row, at.matrix}}, arrived, ranks);
}

inline void tma_load(SharedAddress to, const TensorMap& map, const int (&at)[4], Barrier arrived) {
  start_load<false>(to, {&map, 4, {at[0], at[1], at[2], at[3]}}, arrived, 0);
}

inline void fence_async_proxy() { native::machine->fence_async_proxy(); }

inline void tma_store(const TensorMap& map, BoxOrigin at, SharedAddress from) {
  native::machine->tma->store({&map, 3, {at.column, at.row, at.matrix}}, from);
}

inline void tma_store_commit() { native::machine->tma->commit_stores(); }

template <int Pending>
void tma_store_wait_read() {
  native::machine->tma->await_stores(Pending);
}

}  // namespace ck::hopper
