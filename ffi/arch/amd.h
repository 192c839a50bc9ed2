// Threads, barriers and memory on AMD GPUs, CDNA and RDNA. device.h describes the interface.

#pragma once

#include "arch/types.h"

// Where CUDA's second launch bound counts blocks on a multiprocessor, AMD's counts waves on one of
// the four SIMDs of a compute unit (on RDNA, of a workgroup processor).
#define CK_KERNEL(name, function, block, blocks_per_core)                            \
  extern "C" __attribute__((                                                         \
      global, amdgpu_flat_work_group_size(block, block),                             \
      amdgpu_waves_per_eu(ck::native::waves_per_simd(block, blocks_per_core)))) void \
  name(const ck::Problem problem) {                                                  \
    using namespace ck;                                                              \
    function(problem);                                                               \
  }

namespace ck {

CK_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
CK_DEVICE int lane_index() { return __builtin_amdgcn_workitem_id_x() % wave_size; }
CK_DEVICE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }
CK_DEVICE int block_index_y() { return __builtin_amdgcn_workgroup_id_y(); }
CK_DEVICE int block_index_z() { return __builtin_amdgcn_workgroup_id_z(); }

// The first hidden argument, since version 5 of the code object. The grid's size would be read from
// the dispatch packet, which lies in the host's memory.
CK_DEVICE int block_count() {
  return *(const __attribute__((address_space(4))) u32*)__builtin_amdgcn_implicitarg_ptr();
}

CK_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// A wave's lanes run in step, so this only keeps the compiler from moving accesses across it.
CK_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

template <class T>
CK_DEVICE T& shared() {
  __attribute__((shared, aligned(max(alignof(T), 16u)))) u8 bytes[sizeof(T)];
  return *reinterpret_cast<T*>(bytes);
}

template <class T>
CK_DEVICE T atomic_add(T* address, T x) {
  return __hip_atomic_fetch_add(address, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

CK_DEVICE void await_previous_kernel() {}
CK_DEVICE void release_next_kernel() {}
CK_DEVICE void prefetch_l2(const void*) {}
CK_DEVICE void sched_barrier() { __builtin_amdgcn_sched_barrier(0); }

namespace native {

constexpr int waves_per_simd(int block, int blocks_per_core) {
  return min(ceil_div(ceil_div(block, wave_size) * blocks_per_core, 4), 8);
}

using TwoWords = u32 __attribute__((ext_vector_type(2)));
using FourWords = u32 __attribute__((ext_vector_type(4)));

template <int bytes>
using Piece =
    Conditional<bytes == 16, FourWords, Conditional<bytes == 8, TwoWords, Unsigned<bytes>>>;

// Memory is written and read at different widths, so these accesses may alias any other.
template <class P>
struct __attribute__((may_alias)) Untyped {
  P piece;
};

template <bool once, class P>
CK_DEVICE P load(const P* address) {
  if constexpr (once && sizeof(P) >= 8) return __builtin_nontemporal_load(address);
  return reinterpret_cast<const Untyped<P>*>(address)->piece;
}

template <class P>
CK_DEVICE void store(P* address, P x) {
  reinterpret_cast<Untyped<P>*>(address)->piece = x;
}

CK_DEVICE u32 shuffle(u32 word, int lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, word); }

// Once loops are unrolled the mask is a constant. The small ones are then DPP modifiers, which need
// no trip through the LDS crossbar.
CK_DEVICE u32 shuffle_xor(u32 word, int mask) {
  constexpr int swap_neighbours = 0b10'11'00'01, swap_pairs = 0b01'00'11'10, rotate_by_8 = 0x128;
  if (__builtin_constant_p(mask)) {
    if (mask == 1) return __builtin_amdgcn_mov_dpp(word, swap_neighbours, 0xF, 0xF, true);
    if (mask == 2) return __builtin_amdgcn_mov_dpp(word, swap_pairs, 0xF, 0xF, true);
    if (mask == 8) return __builtin_amdgcn_mov_dpp(word, rotate_by_8, 0xF, 0xF, true);
  }
  return shuffle(word, lane_index() ^ mask);
}

CK_DEVICE u32 opaque(u32 word) {
  asm volatile("" : "+v"(word));
  return word;
}

}  // namespace native
}  // namespace ck
