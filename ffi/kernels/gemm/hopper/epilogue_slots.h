// Divides the epilogue's shared memory among the warps, and among its operands and results.
// `_plan/gemm/hopper_staging.py` chooses what gets a slot, and counts the same bytes.

#pragma once

#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/hopper/chunk.h"

namespace ck::hopper {

template <class Problem, class = typename Problem::Operands, class = typename Problem::Stores>
struct EpilogueSlots;

// The packs are not named as the members of `Problem` are, since g++ would confuse the two.
template <class Problem, class... AllOperands, class... AllStores>
struct EpilogueSlots<Problem, List<AllOperands...>, List<AllStores...>> {
  using Common = Epilogue<Problem>;
  template <class T>
  using ChunkOf = Chunk<T, Problem::chunk_columns>;

  static constexpr int warps = Problem::consumers * warpgroup_warps;

  u8* memory;
  int warp;  // among the consumers'

  static constexpr bool copies_operand(int i) { return Problem::copied_operands >> i & 1; }
  static constexpr bool copies_result(int i) { return Problem::copied_results >> i & 1; }
  static constexpr bool stages_result(int i) { return Problem::staged_results >> i & 1; }
  // Such a result has no chunk in common with the one before it, and uses the same slots.
  static constexpr bool borrows_slots(int i) { return Problem::borrowing_results >> i & 1; }

  // A copied operand may have one element for two columns, as an interleaved rotary table does.
  template <class Operand>
  static constexpr int repeat_of = MapsOf<Operand>::Columns::repeat;
  template <class Operand>
  static constexpr int box_bytes = ChunkOf<typename Operand::Element>::bytes / repeat_of<Operand>;

  // The bytes of one chunk of each copied operand before the given one.
  static constexpr int operand_bytes(int end) {
    int i = 0, total = 0;
    ((total += i < end && copies_operand(i) ? box_bytes<AllOperands> : 0, ++i), ...);
    return total;
  }

  // Shared memory holds the operands' slots, and then for each result its slots or its totals.
  static constexpr int result_offset(int end) {
    int i = 0, total = Problem::operand_slots * operand_bytes(Common::operand_count);
    ((total += i < end ? result_bytes<AllStores>(i) : 0, ++i), ...);
    return warps * total;
  }

  template <class Store>
  static constexpr int result_bytes(int i) {
    if (Store::reduces == Over::rows) return Problem::tile_n * sizeof(typename Store::Reducer);
    if (!stages_result(i) || borrows_slots(i)) return 0;
    return Problem::result_slots * ChunkOf<typename Store::Element>::bytes;
  }

  template <int I>
  CK_DEVICE u8* operand_slot(u32 turn) const {
    constexpr int slots = Problem::operand_slots, start = warps * slots * operand_bytes(I);
    constexpr int size = operand_bytes(I + 1) - operand_bytes(I);
    return memory + start + (warp * slots + turn % slots) * size;
  }

  template <int I>
  CK_DEVICE u8* result_memory(int of_warp) const {
    constexpr int start = result_offset(I), size = (result_offset(I + 1) - start) / warps;
    return memory + start + of_warp * size;
  }

  template <int I>
  CK_DEVICE u8* result_slot(u32 turn) const {
    using Element = typename Common::template StoreAt<I>::Element;
    if constexpr (borrows_slots(I)) return result_slot<max(I - 1, 0)>(turn);
    return result_memory<I>(warp) + turn % Problem::result_slots * ChunkOf<Element>::bytes;
  }

  template <int I>
  CK_DEVICE auto* totals(int of_warp) const {
    using Reducer = typename Common::template StoreAt<I>::Reducer;
    return reinterpret_cast<Reducer*>(result_memory<I>(of_warp));
  }
};

}  // namespace ck::hopper
