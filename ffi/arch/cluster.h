// Messages between the blocks of a cluster, through their shared memory, on sm_90 and later. A
// cluster of one block needs no support, so code written for clusters runs on every GPU.
//
// A mailbox is used once, for any addresses. hopper/all_gather.h passes a few words many times.

#pragma once

#include "arch/device.h"

#if defined(CK_NVIDIA_FAMILY)
#include "arch/hopper/barrier.h"
#endif

namespace ck {

// Lives in shared memory, and serves once. Every thread of the cluster calls `open`, `await_open`
// and `collect` in this order, and may `send` between the last two.
template <int blocks>
class Mailbox;

template <>
class alignas(16) Mailbox<1> {
 public:
  CK_DEVICE void open(int) {}
  CK_DEVICE void await_open() {}
  CK_DEVICE void collect() { sync_block(); }

  template <class T, int N>
  CK_DEVICE void send(int, T* address, const Vec<T, N>& x) {
    store_vec(address, x);
  }
};

#if defined(CK_NVIDIA_FAMILY)

// It counts the bytes that arrive. A barrier across the cluster would need a fence of global scope.
template <int blocks>
class alignas(16) Mailbox {
 public:
  // This block will be sent exactly so many bytes.
  CK_DEVICE void open(int bytes) {
    if (thread_index() == 0) {
      barrier().initialize(1);
      hopper::fence_barrier_init();
    }
    sync_wave();  // the barrier is initialized for the warp, and not by this lane alone
    if (thread_index() == 0) barrier().arrive_expecting(bytes);
    arrive_in_cluster();
  }

  CK_DEVICE void await_open() { await_cluster(); }

  // Stores 8 or 16 bytes at the counterpart of a shared `address` in block `rank`.
  template <class T, int N>
  CK_DEVICE void send(int rank, T* address, const Vec<T, N>& x) {
    const SharedAddress to = shared_address(address);
    hopper::send_words(rank, to, bit_cast<Vec<u32, sizeof(x) / 4>>(x), barrier());
  }

  // Waits until this block can read all that it is sent.
  CK_DEVICE void collect() { barrier().wait(0); }

 private:
  CK_DEVICE hopper::Barrier barrier() const { return {shared_address(&state_)}; }

  u64 state_;
};

#endif

}  // namespace ck
