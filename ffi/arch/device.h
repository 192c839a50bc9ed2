// Threads, barriers, memory and shuffles: what a kernel may use on every GPU.
//
// nvidia.h, amd.h and emulated.h each define:
//   CK_KERNEL(name, function, block, blocks_per_core)   the entry point, on a `ck::Problem`
//   thread_index, lane_index, block_index, block_index_y, block_index_z, block_count
//   sync_block, sync_wave      barriers that also order memory accesses
//   shared<T>()                the block's one instance of T
//   atomic_add(address, x)     for f32, f64 and i32
//   await_previous_kernel, release_next_kernel   NVIDIA's programmatic dependent launch
//   prefetch_l2(address)
//   sched_barrier              AMD's compiler schedules no instruction across it
// and, in `native`, the word-sized pieces from which this file builds the rest.
//
// Kernels reach global and shared memory only through the functions below, which the emulator
// checks. An address is aligned as the type that is moved: `Vec<T, N>` for the vector forms.

#pragma once

#include "arch/convert.h"
#include "arch/math.h"
#include "arch/types.h"

#if defined(CK_NVIDIA)
#include "arch/nvidia.h"
#elif defined(CK_AMD)
#include "arch/amd.h"
#elif defined(CK_EMULATED)
#include "arch/emulated.h"
#else
#include "arch/cpu.h"
#endif

namespace ck {
namespace detail {

// A T as the widest pieces that its alignment allows.
template <class T>
struct Pieces {
  using Piece = native::Piece<access_bytes(alignof(T))>;
  static constexpr int count = sizeof(T) / sizeof(Piece);
  Piece pieces[count];
};

template <class T, bool once>
CK_DEVICE T load(const void* address) {
  using Piece = typename Pieces<T>::Piece;
  Pieces<T> value;
  CK_UNROLL
  for (int i = 0; i < Pieces<T>::count; ++i) {
    value.pieces[i] = native::load<once>(static_cast<const Piece*>(address) + i);
  }
  return bit_cast<T>(value);
}

template <class T>
CK_DEVICE void store(void* address, const T& x) {
  using Piece = typename Pieces<T>::Piece;
  const auto value = bit_cast<Pieces<T>>(x);
  CK_UNROLL
  for (int i = 0; i < Pieces<T>::count; ++i) {
    native::store(static_cast<Piece*>(address) + i, value.pieces[i]);
  }
}

// Applies `function` to each 32-bit word of `x`.
template <class T, class Function>
CK_DEVICE T map_words(const T& x, Function function) {
  if constexpr (sizeof(T) < 4) {
    using Bits = Unsigned<sizeof(T)>;
    return bit_cast<T>(static_cast<Bits>(function(u32{bit_cast<Bits>(x)})));
  } else {
    auto words = bit_cast<Vec<u32, sizeof(T) / 4>>(x);
    CK_UNROLL
    for (int i = 0; i < int(sizeof(T) / 4); ++i) words[i] = function(words[i]);
    return bit_cast<T>(words);
  }
}

}  // namespace detail

template <class T>
CK_DEVICE T load(const T* address) {
  return detail::load<T, false>(address);
}

template <int N, class T>
CK_DEVICE Vec<T, N> load_vec(const T* address) {
  return detail::load<Vec<T, N>, false>(address);
}

// For global memory that is read once and not written before: it bypasses the nearest cache.
template <int N, class T>
CK_DEVICE Vec<T, N> load_vec_once(const T* address) {
  return detail::load<Vec<T, N>, true>(address);
}

// The address alone decides T, so that `store(floats, 0)` works.
template <class T>
CK_DEVICE void store(T* address, const Conditional<true, T, T>& x) {
  detail::store(address, x);
}

template <class T, int N>
CK_DEVICE void store_vec(T* address, const Vec<T, N>& x) {
  detail::store(address, x);
}

#if !defined(CK_NVIDIA_FAMILY) && !defined(CK_CPU)

// What only NVIDIA has, as nvidia.h describes it. Here a copy is done when it returns, and no
// launch has a dynamic segment or a cluster.
template <class T>
CK_DEVICE T& dynamic_shared() {
  return shared<T>();
}

CK_DEVICE void copy_async(void* destination, const void* source, bool exists) {
  using Words = Vec<u32, 4>;
  store(static_cast<Words*>(destination),
        exists ? load(static_cast<const Words*>(source)) : Words{});
}
CK_DEVICE void close_copy_group() {}
template <int pending>
CK_DEVICE void await_copy_groups() {}

CK_DEVICE void arrive_in_cluster() {}
CK_DEVICE void await_cluster() {}

#endif

// The `x` of another lane of this wave. Every lane must make the call.
template <class T>
CK_DEVICE T shuffle(const T& x, int lane) {
  return detail::map_words(x, [lane](u32 word) { return native::shuffle(word, lane); });
}

template <class T>
CK_DEVICE T shuffle_xor(const T& x, int mask) {
  return detail::map_words(x, [mask](u32 word) { return native::shuffle_xor(word, mask); });
}

// Whether `condition` holds in any lane of this wave. Every lane must make the call.
CK_DEVICE bool any_lane(bool condition) {
#if defined(CK_NVIDIA)
  return __any_sync(native::all_lanes, condition);
#else
  u32 found = condition;
  for (int mask = 1; mask < wave_size; mask *= 2) found |= shuffle_xor(found, mask);
  return found;
#endif
}

CK_DEVICE int count_ones(u64 word) {
#if defined(CK_NVIDIA)
  return __popcll(word);
#else
  return __builtin_popcountll(word);
#endif
}

// Stops the compiler from carrying values derived from `x` across this point, in registers.
template <class T>
CK_DEVICE void opaque(T& x) {
  x = detail::map_words(x, [](u32 word) { return native::opaque(word); });
}

}  // namespace ck
