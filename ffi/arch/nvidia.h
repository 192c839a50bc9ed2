// Threads, barriers and memory on NVIDIA GPUs, sm_80 and later. device.h describes the interface.

#pragma once

#include "arch/types.h"

#define CK_KERNEL(name, function, block, blocks_per_core)              \
  extern "C" __global__ void __launch_bounds__(block, blocks_per_core) \
      name(const __grid_constant__ ck::Problem problem) {              \
    using namespace ck;                                                \
    __builtin_assume(threadIdx.x < block);                             \
    function(problem);                                                 \
  }

namespace ck {

CK_DEVICE int thread_index() { return threadIdx.x; }
CK_DEVICE int lane_index() { return threadIdx.x % wave_size; }
CK_DEVICE int block_index() { return blockIdx.x; }
CK_DEVICE int block_index_y() { return blockIdx.y; }
CK_DEVICE int block_index_z() { return blockIdx.z; }
CK_DEVICE int block_count() { return gridDim.x; }

CK_DEVICE void sync_block() { __syncthreads(); }
CK_DEVICE void sync_wave() { __syncwarp(); }

// PTX takes shared memory by a 32-bit address.
using SharedAddress = u32;

CK_DEVICE SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

// The launch's one dynamic segment, whose size the plan gives.
template <class T>
CK_DEVICE T& dynamic_shared() {
  extern __shared__ __align__(1024) u8 dynamic_segment[];
  return *reinterpret_cast<T*>(dynamic_segment);
}

// A T above the limit of static shared memory is the launch's dynamic segment.
template <class T>
CK_DEVICE T& shared() {
  if constexpr (sizeof(T) > 48 * 1024) {
    return dynamic_shared<T>();
  } else {
    __shared__ __align__(alignof(T) > 16 ? alignof(T) : 16) u8 bytes[sizeof(T)];
    return *reinterpret_cast<T*>(bytes);
  }
}

template <class T>
CK_DEVICE T atomic_add(T* address, T x) {
  return atomicAdd(address, x);
}

CK_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

CK_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

CK_DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

CK_DEVICE void sched_barrier() {}

// Starts a copy of 16 aligned bytes from global to shared memory, or of zeros unless `exists`.
CK_DEVICE void copy_async(void* destination, const void* source, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(destination)), "l"(source), "r"(exists ? 16 : 0)
               : "memory");
}

// Makes one group of the copies that this thread has started since the last group.
CK_DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the `pending` latest of this thread's groups have arrived.
template <int pending>
CK_DEVICE void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// The halves of a barrier for all threads of a cluster, on sm_90 and later. It orders no accesses.
CK_DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
CK_DEVICE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

namespace native {

template <int bytes>
using Piece = Conditional<bytes == 16, uint4, Conditional<bytes == 8, uint2, Unsigned<bytes>>>;

// The assembly is volatile so that it stays below `await_previous_kernel`.
template <bool once, class P>
CK_DEVICE P load(const P* address) {
  P x;
  if constexpr (once && sizeof(P) == 16) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "l"(address));
  } else if constexpr (once && sizeof(P) == 8) {
    asm volatile("ld.global.nc.L1::no_allocate.v2.b32 {%0, %1}, [%2];"
                 : "=r"(x.x), "=r"(x.y)
                 : "l"(address));
  } else {
    x = *address;  // narrower loads share their cache lines with the next ones
  }
  return x;
}

// NVRTC may split a plain vector store into words. The test of the address folds at compile time.
template <class P>
CK_DEVICE void store(P* address, P x) {
  if constexpr (sizeof(P) == 16) {
    if (__isGlobal(address)) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(x.x), "r"(x.y),
                   "r"(x.z), "r"(x.w)
                   : "memory");
      return;
    }
  } else if constexpr (sizeof(P) == 8) {
    if (__isGlobal(address)) {
      asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(x.x), "r"(x.y)
                   : "memory");
      return;
    }
  }
  *address = x;
}

constexpr u32 all_lanes = 0xFFFFFFFF;
CK_DEVICE u32 shuffle(u32 word, int lane) { return __shfl_sync(all_lanes, word, lane); }
CK_DEVICE u32 shuffle_xor(u32 word, int mask) { return __shfl_xor_sync(all_lanes, word, mask); }

CK_DEVICE u32 opaque(u32 word) {
  asm volatile("" : "+r"(word));
  return word;
}

}  // namespace native
}  // namespace ck
