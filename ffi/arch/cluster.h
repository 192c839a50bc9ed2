// Messages between the blocks of a cluster, through their shared memory, on sm_90 and later. A
// cluster of one block needs no support, so code written for clusters runs on every GPU.
//
// These go once, to any address. hopper/mailbox.h passes a few words turn after turn.

#pragma once

#include "arch/device.h"

#if defined(CK_NVIDIA)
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

#if defined(CK_NVIDIA)

// It counts the bytes that arrive. A barrier across the cluster would need a fence of global scope.
template <int blocks>
class alignas(16) Mailbox {
 public:
  // This block will be sent exactly so many bytes.
  CK_DEVICE void open(int bytes) {
    if (thread_index() == 0) {
      barrier().initialize(1);
      hopper::publish_barriers();
    }
    sync_wave();  // the barrier is initialized for the warp, and not by this lane alone
    if (thread_index() == 0) barrier().arrive_expecting(bytes);
    arrive_in_cluster();
  }

  CK_DEVICE void await_open() { await_cluster(); }

  // Stores 8 or 16 bytes at the counterpart of a shared `address` in block `rank`.
  template <class T, int N>
  CK_DEVICE void send(int rank, T* address, const Vec<T, N>& x) {
    const u32 to = in_block(rank, hopper::shared_address(address));
    const u32 counter = in_block(rank, barrier().address);
    const auto words = bit_cast<Vec<u32, sizeof(x) / 4>>(x);
#define CK_SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
    if constexpr (sizeof(x) == 16) {
      asm volatile(CK_SEND ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to), "r"(counter),
                   "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    } else {
      static_assert(sizeof(x) == 8);
      asm volatile(CK_SEND ".v2.b32 [%0], {%2, %3}, [%1];" ::"r"(to), "r"(counter), "r"(words[0]),
                   "r"(words[1])
                   : "memory");
    }
#undef CK_SEND
  }

  // Waits until this block can read all that it is sent.
  CK_DEVICE void collect() { barrier().wait(0); }

 private:
  CK_DEVICE hopper::Barrier barrier() const { return {hopper::shared_address(&state_)}; }

  static CK_DEVICE u32 in_block(int rank, hopper::SharedAddress address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  u64 state_;
};

#endif

}  // namespace ck
