// The instructions of hopper/wgmma.h on the emulator.

#pragma once

#include "arch/hopper/barrier.h"

namespace ck::hopper {
namespace emulated {

template <class T>
void widen(const void* sixteen_bytes, f32* values) {
  for (int i = 0; i < int(16 / sizeof(T)); ++i) {
    values[i] = convert<f32>(static_cast<const T*>(sixteen_bytes)[i]);
  }
}

template <class T, bool AlongK>
emulator::Factor factor(u64 descriptor, const u32* registers = nullptr) {
  static_assert(is_one_of<T, f16, bf16, i8, e4m3, e5m2>, "wgmma has no such operand here");
  static_assert(sizeof(T) == 2 || AlongK, "8-bit operands cannot be transposed");
  return {widen<T>, sizeof(T), AlongK, descriptor, registers};
}

template <class Sum, int Count>
void start_product(Sum (&sums)[Count], emulator::Factor a, emulator::Factor b, bool add) {
  static_assert(Count % 8 == 0 && Count <= 128, "N is 16, 32, ... or 256");
  const auto* lanes =
      native::exchange(emulator::Product{a, b, sums, 2 * Count, is_same<Sum, i32>, add});
  if (lane_index() == 0) native::machine->wgmma->start(lanes);
}

}  // namespace emulated

// The elected lane acts for its warp: after all lanes have come, and before any other goes on.
inline void wgmma_fence() {
  if (elect_lane()) native::machine->wgmma->fence();
}

inline void wgmma_commit() {
  if (elect_lane()) native::machine->wgmma->commit();
}

template <int Pending>
void wgmma_wait() {
  if (elect_lane()) native::machine->wgmma->await(Pending);
}

inline void discard_products(bool are_unused) {
  if (elect_lane() && are_unused) native::machine->wgmma->discard_group();
}

template <class T, int Count>
void pin_registers(T (&)[Count]) {}

template <class A, class B, bool AAlongK, bool BAlongK, class Sum, int Count>
void wgmma_async(Sum (&sums)[Count], u64 a, u64 b, bool add) {
  using emulated::factor;
  emulated::start_product(sums, factor<A, AAlongK>(a), factor<B, BAlongK>(b), add);
}

template <class T, bool BAlongK, int Count>
void wgmma_async(f32 (&sums)[Count], const u32 (&a)[4], u64 b, bool add) {
  static_assert(is_one_of<T, f16, bf16>);
  using emulated::factor;
  emulated::start_product(sums, factor<T, true>(0, a), factor<T, BAlongK>(b), add);
}

}  // namespace ck::hopper
