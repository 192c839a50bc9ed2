// The Hopper GEMM for quantized weights, which are dequantized in registers and never stored.
// `_plan/gemm/hopper_dequantizing.py` generates its part of the `Problem`.
//
// Only `wgmma`'s first operand may come from registers, so the factors are swapped: each warpgroup
// multiplies its share of the tile's columns by all its rows. A step of 256 x 128 with 4-bit
// weights then moves 104 KB through shared memory, of the 128 KB that fit in the time of its
// products. Widening the weights into a stage would move 152 KB.

#pragma once

#include "kernels/gemm/hopper/dequantizing/scale_panels.h"
#include "kernels/gemm/hopper/dequantizing/transposer.h"
#include "kernels/gemm/hopper/kernel.h"

namespace ck::hopper {

template <class Problem, class Base = Stages<Problem, WeightLoader<Problem>, Problem::consumers>>
class DequantizingLoop : public Base {
  using T = typename Problem::A;
  using LoaderA = typename Base::LoaderA;
  using Weights = WeightTile<Problem>;
  using Scales = Conditional<Problem::b_scale_block != 0, ScalePanels<Problem>, NoScales<Problem>>;
  using Swapped = typename Transposer<Problem>::Swapped;
  using Base::await_stage, Base::position, Base::problem, Base::release, Base::ring;

  static constexpr int slabs = Weights::slabs;
  static constexpr int instructions = piece_depth * sizeof(T) / wgmma_depth_bytes;  // of a piece
  using Fragments = u32[slabs][instructions][4];

 public:
  static constexpr bool dequantizes = true;
  static constexpr int bytes = Base::bytes + Scales::bytes + Transposer<Problem>::bytes;
  static constexpr int barriers = Base::barriers + Scales::barriers;

  CK_DEVICE DequantizingLoop(const Problem& problem, SharedAddress ring, Barrier first, u8* memory)
      : Base(problem, ring, first),
        memory_(memory),
        scales_(memory + Base::bytes, first[Base::barriers]) {}

  CK_DEVICE void initialize() const {
    Base::initialize();
    scales_.initialize();
  }

  // For the producer's warps that do not issue TMA's loads.
  CK_DEVICE void supply_scales() {
    const Scheduler<Problem> scheduler(problem);
    await_previous_kernel();
    const int count = scheduler.count();
    for (int turn = 0; turn < count; ++turn) {
      const Tile tile = scheduler[turn];
      if (has_products(tile)) scales_.fill(problem, tile);
    }
  }

  // All consumers call this together. While the tensor cores multiply one piece of a step, the
  // lanes dequantize the next into a second set of registers.
  template <class Issued>
  CK_DEVICE void multiply(typename TileSums<Problem>::Sums& sums, const Tile& tile, int, Issued) {
    if (!has_products(tile)) return Base::pass(tile);
    const int warp = uniform_warp_index() - warpgroup_warps;
    const Weights weights(warp);
    const u32 first_entry = Scales::first_entry(warp);
    Swapped swapped = {};
    Fragments fragments[2];
    int previous = -1, left = tile.k.steps;
    // Given a way around either loop, the assembler would wait after every product.
    CK_NO_UNROLL
    do {
      scales_.await_panel();
      int step = 0;
      CK_NO_UNROLL
      do {
        await_stage();
        const u8* stage = memory_ + position.b_offset() + Base::Position::b_start;
        typename Scales::Piece scales;
        CK_UNROLL
        for (int piece = 0; piece < 2; ++piece) {
          const auto codes = weights.read(stage, piece * piece_depth);
          scales_.read(scales, first_entry, step, piece);
          await_products<1>();  // those that read this piece's registers in the step before
          if (piece == 1 && previous >= 0) release(previous);
          dequantize(fragments[piece], codes, scales);
          issue(swapped, fragments[piece], piece);
        }
        previous = position.stage;
        position.advance();
      } while (++step < min(left, Scales::steps));
      scales_.release_panel();
    } while ((left -= Scales::steps) > 0);
    await_products<0>();
    release(previous);
    CK_UNROLL
    for (int slab = 0; slab < slabs; ++slab) pin_sums(swapped[slab]);
    Transposer<Problem>::transpose(sums, swapped, memory_ + Base::bytes + Scales::bytes, warp);
  }

 private:
  u8* memory_;
  Scales scales_;

  static CK_DEVICE bool has_products(const Tile& tile) {
    return !Base::is_ragged || (tile.row < tile.row_end && tile.k.steps > 0);
  }

  static CK_DEVICE void dequantize(Fragments& fragments, const typename Weights::Piece& codes,
                                   const typename Scales::Piece& scales) {
    static_for<slabs * 2 * piece_pairs>([&](int i) {
      const int slab = i / (2 * piece_pairs), eighth = i / 2 % piece_pairs, side = i % 2;
      fragments[slab][eighth / 2][i % 4] =
          scales.dequantize(codes.pair(slab, side, eighth), slab, side, eighth);
    });
    // Arithmetic that sank in among the products would serialize them.
    static_for<slabs * instructions>(
        [&](int i) { pin_sums(fragments[i / instructions][i % instructions]); });
  }

  CK_DEVICE void issue(Swapped& swapped, const Fragments& fragments, int piece) const {
    const u64 rows = advance_descriptor(LoaderA::descriptor(ring), position.a_offset());
    begin_products();
    CK_UNROLL
    for (int i = 0; i < instructions * slabs; ++i) {
      const u32 offset = LoaderA::offset(0, piece * instructions + i / slabs);
      multiply_async<T, LoaderA::k_major>(swapped[i % slabs], fragments[i % slabs][i / slabs],
                                          advance_descriptor(rows, offset), true);
    }
    commit_products();
  }
};

template <class Problem>
CK_DEVICE void dequantizing_gemm(const Problem& problem) {
  gemm<Problem, DequantizingLoop<Problem>>(problem);
}

}  // namespace ck::hopper
