// The Hopper GEMM for quantized weights, which are dequantized in registers and never stored.
// `_plan/gemm/hopper_dequantizing.py` generates its part of the `Problem`.
//
// Only `wgmma`'s first operand may come from registers, so the factors are swapped: each warpgroup
// multiplies its share of the tile's columns by all its rows. A step of 256 x 128 with 4-bit
// weights then moves 104 KB through shared memory, of the 128 KB that fit in the time of its
// products. Widening the weights into a stage would move 152 KB.
//
// With few rows the time is that of the instructions, and a warpgroup needs fewer for each weight
// if it has 128 columns. In a tile that has no more, the two take turns along K.

#pragma once

#include "kernels/gemm/hopper/dequantizing/scale_panels.h"
#include "kernels/gemm/hopper/dequantizing/transposer.h"
#include "kernels/gemm/hopper/kernel.h"

namespace ck::hopper {

template <class Problem,
          class Base = Stages<Problem, WeightLoader<Problem>, Problem::consumers / Problem::k_parts,
                              Problem::multiplied_rows>>
class DequantizingLoop : public Base {
  using T = typename Problem::A;
  using LoaderA = typename Base::LoaderA;
  using Weights = WeightTile<Problem>;
  using Scales = Conditional<Problem::b_scale_block != 0, ScalePanels<Problem>, NoScales<Problem>>;
  using Swapped = typename Transposer<Problem>::Swapped;
  using Base::filled, Base::position, Base::problem, Base::release, Base::ring;

  static constexpr int slabs = Weights::slabs, slab_sums = Problem::multiplied_rows / 2;
  static constexpr int instructions = piece_depth * sizeof(T) / wgmma_depth_bytes;  // of a piece
  using Fragments = u32[slabs][instructions][4];

  // In each round, a warpgroup multiplies two steps. Those that split K have stages of their own.
  static constexpr int span = 2, round = span * Problem::k_parts;
  static constexpr int stage_bytes = Base::bytes / Problem::stages;
  static_assert(Problem::stages % round == 0);
  // Before which piece of a round a warpgroup waits for its second stage. In a long ring it can
  // wait for both at the start, so that no wait interrupts the round.
  static constexpr int second_wait = Problem::stages >= 6 * Problem::k_parts ? 0 : 2;

 public:
  static constexpr bool dequantizes = true;
  static constexpr int readers = Problem::consumers;  // of a tile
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
    for (int turn = 0; turn < count; ++turn) scales_.fill(problem, scheduler[turn]);
  }

  // All consumers call this together.
  template <class Issued>
  CK_DEVICE void multiply(typename TileSums<Problem>::Sums& sums, const Tile& tile, int, Issued) {
    if (Base::may_have_no_steps && tile.k.steps == 0) return;
    const int warp = uniform_warp_index() - warpgroup_warps;
    Progress own(warp);
    int left = tile.k.steps;
    // If a branch could skip this loop or the inner one, the assembler would serialize `wgmma`.
    CK_NO_UNROLL
    do {
      scales_.await_panel();
      const int steps = min(left, Scales::steps);
      if constexpr (Scales::may_fold) {
        scales_.can_fold() ? multiply_panel<true>(own, steps) : multiply_panel<false>(own, steps);
      } else {
        multiply_panel<false>(own, steps);
      }
      scales_.release_panel();
    } while ((left -= Scales::steps) > 0);
    await_sums(own);
    release(own.unreleased_stage);
    static_for<slabs * slab_sums>(
        [&](int i) { own.totals[i / slab_sums][i % slab_sums] *= Widening<Problem>::factor; });
    Transposer<Problem>::transpose(sums, own.totals, memory_ + Base::bytes + Scales::bytes, warp);
  }

 private:
  u8* memory_;
  Scales scales_;

  // What a warp keeps from one round to the next.
  struct Progress {
    int first_step;  // of a round, that its warpgroup multiplies
    Weights weights;
    u32 first_entry;
    int unreleased_stage = -1;
    Fragments fragments[2];
    Swapped totals = {};
    // A loop that promotes sums each block of K apart.
    Swapped block = {};
    typename Scales::Piece block_scales = {};

    CK_DEVICE explicit Progress(u32 warp)
        : first_step(warp / Weights::warps * span),
          weights(warp % Weights::warps),
          first_entry(Scales::first_entry(warp % Weights::warps, first_step)) {}

    // The sums that `wgmma` writes.
    CK_DEVICE Swapped& running() { return Problem::promotes ? block : totals; }
  };

  // While the tensor cores multiply one piece of a step, the lanes dequantize the next into a
  // second set of registers.
  template <bool folds>
  CK_DEVICE void multiply_panel(Progress& own, int steps) {
    int step = 0;
    // The assembler serializes all products if any are under way where two loops part or join.
    if constexpr (Scales::may_fold) await_sums(own);
    CK_NO_UNROLL
    do {
      const int first_stage = position.stage + own.first_step;
      typename Scales::Piece scales;
      CK_UNROLL
      for (int i = 0; i < 2 * span; ++i) {
        const int stage = first_stage + i / 2, piece = i % 2;
        const bool starts_block = i * piece_depth % Scales::block_depth == 0;
        if (i == 0) filled[first_stage].wait(position.phase);
        if (i == second_wait) filled[first_stage + 1].wait(position.phase);
        const u8* weights = memory_ + stage * stage_bytes + Base::Position::b_start;
        const auto codes = own.weights.read(weights, piece * piece_depth);
        if (starts_block) scales_.read(scales, own.first_entry, step, i);
        wgmma_wait<1>();  // those that read this piece's registers in the step before
        if (i == 1 && own.unreleased_stage >= 0) release(own.unreleased_stage);
        if (i == 3) release(first_stage);
        dequantize<folds>(own.fragments[piece], codes, scales);
        if (Problem::promotes && starts_block) {
          await_sums(own);
          own.block_scales = scales;
        }
        issue(own.running(), own.fragments[piece], stage, piece,
              !(Problem::promotes && starts_block));
      }
      own.unreleased_stage = first_stage + 1;
      position.advance(round);
    } while ((step += round) < steps);
    if constexpr (Scales::may_fold) await_sums(own);
  }

  template <bool folds>
  static CK_DEVICE void dequantize(Fragments& fragments, const typename Weights::Piece& codes,
                                   const typename Scales::Piece& scales) {
    static_for<slabs * 2 * piece_pairs>([&](int i) {
      const int slab = i / (2 * piece_pairs), eighth = i / 2 % piece_pairs, side = i % 2;
      fragments[slab][eighth / 2][i % 4] =
          scales.template dequantize<folds>(codes.pair(slab, side, eighth), slab, side, eighth);
    });
    // Arithmetic that sank in among the products would serialize them.
    static_for<slabs * instructions>(
        [&](int i) { pin_registers(fragments[i / instructions][i % instructions]); });
  }

  // Afterwards `totals` has all the products so far.
  static CK_DEVICE void await_sums(Progress& own) {
    wgmma_wait<0>();
    static_for<slabs>([&](int slab) { pin_registers(own.running()[slab]); });
    if constexpr (Problem::promotes) {
      static_for<slabs>([&](int slab) {
        CK_UNROLL
        for (int i = 0; i < slab_sums; ++i) {
          own.totals[slab][i] += own.block[slab][i] * own.block_scales.scale(slab, i / 2 % 2);
        }
        pin_registers(own.totals[slab]);
      });
    }
  }

  CK_DEVICE void issue(Swapped& swapped, const Fragments& fragments, int stage, int piece,
                       bool add) const {
    const u64 rows = advance_descriptor(LoaderA::descriptor(ring), stage * stage_bytes);
    wgmma_fence();
    CK_UNROLL
    for (int i = 0; i < instructions * slabs; ++i) {
      const u32 offset = LoaderA::offset(0, piece * instructions + i / slabs);
      wgmma_async<T, LoaderA::k_major>(swapped[i % slabs], fragments[i % slabs][i / slabs],
                                       advance_descriptor(rows, offset), add || i >= slabs);
    }
    wgmma_commit();
  }
};

template <class Problem>
CK_DEVICE void dequantizing_gemm(const Problem& problem) {
  gemm<Problem, DequantizingLoop<Problem>>(problem);
}

}  // namespace ck::hopper
