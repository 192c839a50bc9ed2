// Passes small values between the blocks of a cluster, with no fence: unlike a cluster barrier, it
// does not wait for the sender's earlier loads and stores.

#pragma once

#include "arch/hopper/barrier.h"

namespace ck::hopper {

// In each turn, every block receives one T from each of `senders`. No one may send for turn n + 2
// before receiving turn n + 1. `id` tells a kernel's instances apart.
template <class T, int senders, int id>
class AllGather {
 public:
  // Every thread of the cluster calls this first, and passes a cluster barrier before it sends.
  static CK_DEVICE void open() {
    if (thread_index() == 0) {
      barrier(0).initialize(1);
      barrier(1).initialize(1);
      fence_barrier_init();
    }
  }

  static CK_DEVICE void send(const T& value, int block, int sender, int turn) {
    const auto words = bit_cast<Vec<u32, sizeof(T) / 4>>(value);
    const SharedAddress slot = shared_address(&shared<Storage>().slots[turn & 1][sender]);
    CK_UNROLL
    for (int i = 0; i < int(sizeof(T) / 4); ++i) {
      send_words(block, slot + 4 * i, Vec<u32, 1>{words[i]}, barrier(turn));
    }
  }

  // Every thread of the block calls this. It returns the senders' values.
  static CK_DEVICE const T* receive(int turn) {
    if (thread_index() == 0) barrier(turn).arrive_expecting(senders * sizeof(T));
    barrier(turn).wait(turn >> 1 & 1);
    return shared<Storage>().slots[turn & 1];
  }

 private:
  struct Storage {
    u64 barriers[2];
    T slots[2][senders];
  };

  static CK_DEVICE Barrier barrier(int turn) {
    return {shared_address(&shared<Storage>().barriers[turn & 1])};
  }
};

}  // namespace ck::hopper
