// Hopper's synchronization: mbarriers, named barriers, clusters, and warp specialization.

#pragma once

#include "arch/device.h"

namespace ck::hopper {

// An `mbarrier`. Its phase ends when all its arrivals, and all the bytes they announced, have come.
struct Barrier {
  SharedAddress address;

  static constexpr int bytes = 8;

  CK_DEVICE Barrier operator[](int index) const { return {address + index * bytes}; }

  CK_DEVICE void initialize(int arrivals) const;
  CK_DEVICE void arrive() const;
  CK_DEVICE void arrive_expecting(int copied_bytes) const;

  // Arrives once the copies that this thread has started with `copy_async_to_stage` are done.
  CK_DEVICE void arrive_after_copies() const;

  // Arrives at this barrier's counterpart in block `rank` of the cluster.
  CK_DEVICE void arrive_in(int rank) const;

  // Waits for the end of the phase of this parity. On a new barrier, parity 1 passes at once.
  CK_DEVICE void wait(int parity) const;
};

constexpr int warpgroup_warps = 4;
constexpr int warpgroup_threads = warpgroup_warps * wave_size;

// Tells the compiler that all lanes agree on `x`, so that what derives from it stays in uniform
// registers.
template <class T>
CK_DEVICE T uniform(const T& x) {
  return shuffle(x, 0);
}

CK_DEVICE int uniform_warp_index() { return uniform(int(thread_index()) / wave_size); }

}  // namespace ck::hopper

#if defined(CK_EMULATED)
#include "arch/hopper/emulated/barrier.h"
#else

namespace ck::hopper {

CK_DEVICE void Barrier::initialize(int arrivals) const {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
}

CK_DEVICE void Barrier::arrive() const {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
}

CK_DEVICE void Barrier::arrive_expecting(int copied_bytes) const {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
               "r"(copied_bytes)
               : "memory");
}

CK_DEVICE void Barrier::arrive_after_copies() const {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
}

CK_DEVICE void Barrier::arrive_in(int rank) const {
  asm volatile(
      "{ .reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
      "r"(rank)
      : "memory");
}

CK_DEVICE void Barrier::wait(int parity) const {
  asm volatile(
      "{ .reg .pred over;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra retry; }" ::"r"(address),
      "r"(parity)
      : "memory");
}

// Stores 1, 2 or 4 words at the counterpart of `to` in block `rank` of the cluster, and counts
// their bytes at the counterpart of `arrived`.
template <int N>
CK_DEVICE void send_words(int rank, SharedAddress to, const Vec<u32, N>& words, Barrier arrived) {
  if constexpr (N == 1) {
    asm volatile(
        "{ .reg .b32 slot, barrier;\n"
        "mapa.shared::cluster.u32 slot, %0, %3;\n"
        "mapa.shared::cluster.u32 barrier, %2, %3;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [slot], %1, [barrier]; }" ::"r"(
            to),
        "r"(words[0]), "r"(arrived.address), "r"(rank)
        : "memory");
  } else {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(to) : "r"(rank));
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(arrived.address) : "r"(rank));
#define CK_SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
    if constexpr (N == 4) {
      asm volatile(CK_SEND ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to), "r"(arrived.address),
                   "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    } else {
      static_assert(N == 2);
      asm volatile(CK_SEND ".v2.b32 [%0], {%2, %3}, [%1];" ::"r"(to), "r"(arrived.address),
                   "r"(words[0]), "r"(words[1])
                   : "memory");
    }
#undef CK_SEND
  }
}

// Starts a copy of 16 aligned bytes from global memory, or of zeros unless it `exists`. Unlike
// `copy_async`, it has the L2 fetch the whole line.
CK_DEVICE void copy_async_to_stage(SharedAddress to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(to),
      "l"(from), "r"(u32(exists))
      : "memory");
}

// Makes initialized barriers visible to TMA and, after `sync_cluster`, to other blocks.
CK_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

CK_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// A barrier for `Threads`, of which some wait and the others only arrive. `name` is from 1 to 15;
// `sync_block` uses 0.
template <int Threads>
CK_DEVICE void sync_named_barrier(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(Threads) : "memory");
}

template <int Threads>
CK_DEVICE void arrive_at_named_barrier(int name) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "n"(Threads) : "memory");
}

// True in one lane of a converged warp, always the same one.
CK_DEVICE bool elect_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// A whole warpgroup hands registers to the block's pool, or waits to take them from it.
template <int PerThread>
CK_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PerThread));
}

template <int PerThread>
CK_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(PerThread));
}

}  // namespace ck::hopper

#endif

namespace ck::hopper {

// `name` differs between warpgroups.
CK_DEVICE void sync_warpgroup(int name) { sync_named_barrier<warpgroup_threads>(name); }

}  // namespace ck::hopper
