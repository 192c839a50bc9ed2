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

// The first lane acts for its warp: after all lanes have come, and before any other goes on.
inline bool leads_warp() { return elect_lane(); }

template <class Sum, int Count>
void start_product(Sum (&sums)[Count], emulator::Factor a, emulator::Factor b, bool add) {
  const auto* lanes =
      native::exchange(emulator::Product{a, b, sums, 2 * Count, is_same<Sum, i32>, add});
  if (lane_index() == 0) native::machine->wgmma->start(lanes);
}

}  // namespace emulated

inline void begin_products() {
  if (emulated::leads_warp()) native::machine->wgmma->fence();
}

inline void commit_products() {
  if (emulated::leads_warp()) native::machine->wgmma->commit();
}

template <int Pending>
void await_products() {
  if (emulated::leads_warp()) native::machine->wgmma->await(Pending);
}

inline void discard_products(bool are_unused) {
  if (emulated::leads_warp() && are_unused) native::machine->wgmma->discard_group();
}

template <class Sum, int Count>
void pin_sums(Sum (&)[Count]) {}

template <class A, class B, bool AAlongK, bool BAlongK, class Sum, int Count>
void multiply_async(Sum (&sums)[Count], u64 a, u64 b, bool add) {
  using emulated::factor;
  emulated::start_product(sums, factor<A, AAlongK>(a), factor<B, BAlongK>(b), add);
}

template <class T, bool BAlongK, int Count>
void multiply_async(f32 (&sums)[Count], const u32 (&a)[4], u64 b, bool add) {
  using emulated::factor;
  emulated::start_product(sums, factor<T, true>(0, a), factor<T, BAlongK>(b), add);
}

}  // namespace ck::hopper
