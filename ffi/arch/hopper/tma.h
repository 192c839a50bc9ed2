// Hopper's tensor memory accelerator (TMA): boxes of a tensor, to and from shared memory.
// One thread issues a copy. Parts of a box outside the tensor read as zeros and are not written.

#pragma once

#include "arch/hopper/barrier.h"

namespace ck::hopper {

// Where a box begins, in elements.
struct BoxOrigin {
  int column, row, matrix;
};

// The offset of a byte in a box whose rows are `RowBytes` long (32, 64 or 128) and swizzled by as
// much. The box must begin at a multiple of 8 rows' bytes.
template <int RowBytes>
CK_DEVICE u32 swizzled(int row, int byte) {
  const u32 line = row * RowBytes / 128;
  return row * RowBytes + (byte ^ (line % (RowBytes / 16) * 16));
}

}  // namespace ck::hopper

#if defined(CK_EMULATED)
#include "arch/hopper/emulated/tma.h"
#else

namespace ck::hopper {

CK_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies a box to this block, or with `Multicast` to the same place in each block of the cluster
// whose bit is set in `ranks`. Counts its bytes at `arrived` in each.
template <bool Multicast = false>
CK_DEVICE void tma_load(SharedAddress to, const TensorMap& map, BoxOrigin at, Barrier arrived,
                        u16 ranks = 0) {
  if constexpr (!Multicast) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
        "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(arrived.address)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(arrived.address), "h"(ranks)
        : "memory");
  }
}

// The same for a tensor of four axes, the fastest first.
CK_DEVICE void tma_load(SharedAddress to, const TensorMap& map, const int (&at)[4],
                        Barrier arrived) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(arrived.address)
      : "memory");
}

// Makes ordinary stores to shared memory visible to TMA and `wgmma`, which use the async proxy.
CK_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

CK_DEVICE void tma_store(const TensorMap& map, BoxOrigin at, SharedAddress from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(from)
      : "memory");
}

// Closes a group of this thread's stores.
CK_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's last `Pending` groups have read their shared memory.
template <int Pending>
CK_DEVICE void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace ck::hopper

#endif
