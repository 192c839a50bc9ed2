// Adds up a tile whose K the blocks of a cluster have split, through their shared memory. That
// takes no scratch and no second launch.
//
// The rows of each warp have an owner among the blocks. The same warp of every other block sends
// its sums there, into the ring of stages, which is idle by then. The owner adds them in a fixed
// order and runs the epilogue.

#pragma once

#include "arch/cluster.h"
#include "kernels/gemm/hopper/schedule.h"
#include "kernels/gemm/hopper/sums.h"

namespace ck::hopper {

template <class Problem, int RingBytes>
class ClusterSum {
  using Layout = TileSums<Problem>;
  using Sum = typename Layout::Sum;

  static constexpr int blocks = Problem::cluster_k;
  static constexpr int warps = Layout::team * warpgroup_warps;  // on one tile
  static constexpr int run = 4;                                 // sums in one message
  static constexpr int lane_sums = Layout::slabs * Layout::slab_sums;
  static constexpr int warp_sums = lane_sums * wave_size;

  static_assert(blocks <= warps, "every block must own some rows");
  static_assert(ceil_div(warps, blocks) * (blocks - 1) * warp_sums * sizeof(Sum) <= RingBytes,
                "the ring cannot hold what an owner receives");

 public:
  CK_DEVICE ClusterSum(Mailbox<blocks>& mailbox, u8* ring)
      : mailbox(mailbox), inbox(reinterpret_cast<Sum*>(ring)) {}

  // Whether this block finishes the rows of its consumer warp `warp`.
  static CK_DEVICE bool owns(int warp) { return blocks == 1 || owner(warp) == rank(); }

  // The producer's warp calls this after its last load, and `add` does for the consumers.
  CK_DEVICE void open() {
    const int owned = first_owned(rank() + 1) - first_owned(rank());
    mailbox.open(owned * (blocks - 1) * warp_sums * sizeof(Sum));
  }

  // Afterwards the owner's `sums` cover all of K.
  CK_DEVICE void add(typename Layout::Sums& sums, int warp) {
    open();
    mailbox.await_open();
    const int to = owner(warp);
    Sum* slots = inbox + (warp - first_owned(to)) * (blocks - 1) * warp_sums + lane_index() * run;
    if (to != rank()) {
      send(sums, to, slots + (rank() - (rank() > to)) * warp_sums);
      return;
    }
    mailbox.collect();
    CK_NO_UNROLL
    for (int sender = 0; sender < blocks - 1; ++sender) receive(sums, slots + sender * warp_sums);
  }

 private:
  Mailbox<blocks>& mailbox;
  Sum* inbox;

  static CK_DEVICE int rank() { return u32(block_index()) % blocks; }

  // A block owns neighbouring warps, since those run on different schedulers.
  static CK_DEVICE int owner(int warp) { return u32(warp) * blocks / warps; }
  static CK_DEVICE int first_owned(int block) { return ceil_div(block * warps, blocks); }

  static CK_DEVICE Sum& at(typename Layout::Sums& sums, int i) {
    return sums[i / Layout::slab_sums][i % Layout::slab_sums];
  }

  CK_DEVICE void send(typename Layout::Sums& sums, int to, Sum* slot) {
    CK_UNROLL
    for (int first = 0; first < lane_sums; first += run) {
      Vec<Sum, run> message;
      CK_UNROLL
      for (int i = 0; i < run; ++i) message[i] = at(sums, first + i);
      mailbox.send(to, slot + first * wave_size, message);
    }
  }

  static CK_DEVICE void receive(typename Layout::Sums& sums, const Sum* slot) {
    CK_UNROLL
    for (int first = 0; first < lane_sums; first += run) {
      const auto message = load_vec<run>(slot + first * wave_size);
      CK_UNROLL
      for (int i = 0; i < run; ++i) at(sums, first + i) += message[i];
    }
  }
};

}  // namespace ck::hopper
