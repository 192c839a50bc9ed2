// The products of one tile, for factors that `wgmma` reads from the stages as they are.

#pragma once

#include "kernels/gemm/hopper/block_scales.h"
#include "kernels/gemm/hopper/stages.h"
#include "kernels/gemm/hopper/sums.h"

namespace ck::hopper {

template <class Problem>
using PlainLoaderB = TmaLoader<typename Problem::B, typename Problem::BMap, Problem::tile_n,
                               Problem::b_box, Problem::cluster_m, 1>;

// Each warpgroup multiplies the rows that it finishes, by both matrices of a pair at once.
template <class Problem,
          class Base = Stages<Problem, PlainLoaderB<Problem>, TileSums<Problem>::team>>
struct MainLoop : Base {
  using A = typename Problem::A;
  using B = typename Problem::B;
  using LoaderA = typename Base::LoaderA;
  using LoaderB = PlainLoaderB<Problem>;
  using Position = typename Base::Position;
  using Sum = typename TileSums<Problem>::Sum;
  using Sums = typename TileSums<Problem>::Sums;
  using Base::await_stage, Base::position, Base::problem, Base::release, Base::ring;

  static constexpr int slabs = TileSums<Problem>::slabs, slab_sums = TileSums<Problem>::slab_sums;
  static constexpr bool dequantizes = false;

  // The fp8 instruction keeps about 14 bits of a sum, so each stage's sum is added up outside it.
  // So is that of each block of K that has its own scales.
  static constexpr bool is_scaled = Problem::a_scale_block != 0 || Problem::b_scale_block != 0;
  static constexpr bool promotes = is_scaled || (sizeof(A) == 1 && is_same<Sum, f32>);
  static constexpr int stage_instructions = stage_depth_bytes / wgmma_depth_bytes;

  CK_DEVICE MainLoop(const Problem& problem, SharedAddress ring, Barrier first, u8*)
      : Base(problem, ring, first) {}

  // The consumers' side: the sums of the rows from `row` of `tile`. Calls `issued` as soon
  // as the last product is under way.
  template <class Issued>
  CK_DEVICE void multiply(Sums& sums, const Tile& tile, int row, Issued issued) {
    if constexpr (promotes) {
      multiply_promoting(sums, tile, row);
      issued();
    } else {
      // A stage is released one step late, so that the tensor cores always have work queued.
      int previous = 0;
      CK_NO_UNROLL
      for (int step = 0; step < tile.k.steps; ++step, position.advance()) {
        await_stage();
        if (ends_in_padding(problem, tile, step)) {
          issue_step<stage_instructions - padding_instructions<Problem>>(sums, row, step > 0);
        } else {
          issue_step<stage_instructions>(sums, row, step > 0);
        }
        wgmma_wait<1>();
        if (step > 0) release(previous);
        previous = position.stage;
      }
      issued();
      wgmma_wait<0>();
      if (!Base::may_have_no_steps || tile.k.steps > 0) release(previous);
      CK_UNROLL
      for (int slab = 0; slab < slabs; ++slab) pin_registers(sums[slab]);
    }
  }

 private:
  // While one warpgroup adds, the products of another keep the tensor cores busy.
  CK_DEVICE void multiply_promoting(Sums& sums, const Tile& tile, int row) {
    // A promotion covers `span` whole stages, or else one of a stage's `parts`.
    constexpr int span = Problem::promotion_steps;
    constexpr int blocks = Problem::a_scale_block | Problem::b_scale_block | LoaderB::depth;
    constexpr int parts = LoaderB::depth / (blocks & -blocks);
    constexpr int count = stage_instructions / parts;
    const u32 end = tile.k.begin + u32(tile.k.steps) * tile.k.stride;
    ScaleReader<Problem, span * LoaderB::depth / parts> reader(problem, tile, row);
    TileSums<Problem>::clear(sums);
    CK_NO_UNROLL
    for (u32 k = tile.k.begin; k < end; k += span * tile.k.stride) {
      const Position start = position;
      CK_UNROLL
      for (int part = 0; part < parts; ++part) {
        const auto scales = reader.next();
        CK_UNROLL
        for (int slab = 0; slab < slabs; ++slab) {
          Sum partial[slab_sums];
          position = start;
          CK_UNROLL
          for (int i = 0; i < span; ++i, position.advance()) {
            if (part == 0 && slab == 0) await_stage();
            wgmma_fence();
            issue<count>(partial, row, slab, part * count, i > 0);
            wgmma_commit();
          }
          wgmma_wait<0>();
          pin_registers(partial);
          if (part == parts - 1 && slab == slabs - 1) release_from(start, span);
          CK_UNROLL
          for (int i = 0; i < slab_sums; ++i) sums[slab][i] += partial[i] * scales.of_sum(slab, i);
          pin_registers(sums[slab]);
        }
      }
    }
  }

  template <int count>
  CK_DEVICE void issue_step(Sums& sums, int row, bool add) const {
    wgmma_fence();
    CK_UNROLL
    for (int slab = 0; slab < slabs; ++slab) issue<count>(sums[slab], row, slab, 0, add);
    wgmma_commit();
  }

  // Starts `count` of the stage's instructions, from `first` on.
  template <int count>
  CK_DEVICE void issue(Sum (&sums)[slab_sums], int row, int slab, int first, bool add) const {
    const u64 a = advance_descriptor(LoaderA::descriptor(ring + LoaderA::offset(row, 0)),
                                     position.a_offset());
    const u64 b =
        advance_descriptor(LoaderB::descriptor(ring + Position::b_start), position.b_offset());
    CK_UNROLL
    for (int i = first; i < first + count; ++i) {
      wgmma_async<A, B, LoaderA::k_major, LoaderB::k_major>(
          sums, advance_descriptor(a, LoaderA::offset(slab * wgmma_rows, i)),
          advance_descriptor(b, LoaderB::offset(0, i)), add || i > first);
    }
  }

  CK_DEVICE void release_from(Position at, int count) const {
    CK_UNROLL
    for (int i = 0; i < count; ++i, at.advance()) release(at.stage);
  }
};

}  // namespace ck::hopper
