// Brings the scales and zero points of quantized weights to the consumers, ready for arithmetic on
// pairs of 16-bit floats.
//
// TMA could not: they come in any type and alignment, and a step needs only a few bytes of each
// row. So the producer's idle warps fill a *panel* in shared memory for several steps at once,
// while the consumers read the one before.

#pragma once

#include "arch/hopper/ring.h"
#include "kernels/gemm/hopper/block_scales.h"
#include "kernels/gemm/hopper/dequantizing/arithmetic.h"
#include "kernels/gemm/hopper/dequantizing/weight_tile.h"

namespace ck::hopper {

// For weights whose scales, if any, the epilogue applies.
template <class Problem>
struct NoScales {
  static constexpr int bytes = 0, barriers = 0, steps = 1 << 30, block_depth = 1 << 30;
  static constexpr bool may_fold = false;

  struct Piece {
    template <bool>
    CK_DEVICE u32 dequantize(StoredPair<typename Problem::B> pair, int, int, int) const {
      return Widening<Problem>::widen(pair);
    }
  };

  CK_DEVICE NoScales(u8*, Barrier) {}
  CK_DEVICE void initialize() const {}
  CK_DEVICE void fill(const Problem&, const Tile&) {}
  static CK_DEVICE u32 first_entry(int, int) { return 0; }
  CK_DEVICE void await_panel() const {}
  CK_DEVICE void release_panel() {}
  CK_DEVICE void read(Piece&, u32, u32, int) const {}
};

template <class Problem>
class ScalePanels {
  using T = typename Problem::A;
  using Stored = typename Problem::B;
  using Weights = WeightTile<Problem>;
  using Scale = typename Problem::BScale::Element;
  using Words = Conditional<Problem::promotes, ScaleHalves<Scale>, ScaleWords<T, Scale>>;
  static constexpr bool has_zero_points = Form<Problem>::has_zero_points;
  using Zero = typename ZeroPointType<Problem>::Type;

  // An entry serves `entry_columns` x `entry_depth` weights, and one of those is 1. A panel's rows
  // run along that axis: along K in the gradient of a layer's input, and otherwise along N.
  static constexpr int entry_columns = Problem::entry_columns, entry_depth = Problem::entry_depth;
  static constexpr bool varies_by_k = entry_depth == 1;
  static constexpr int step_depth = Schedule<Problem>::step_depth;
  static constexpr int depth = Problem::panel_steps * step_depth;
  static constexpr int rows = varies_by_k ? Weights::width / entry_columns : depth / entry_depth;
  // The padding spreads a column of entries over the banks.
  static constexpr int padding = 8, pitch = (varies_by_k ? depth : Weights::width) + padding;

  // Each of a scale's words has a plane, and so have the zero points.
  static constexpr int planes = Words::count + has_zero_points;
  static constexpr int plane_size = rows * pitch, panels = 2;
  static constexpr int filling_warps = warpgroup_warps - 1;

 public:
  static constexpr int bytes = ceil_div(panels * planes * plane_size * 2, 1024) * 1024;
  static constexpr int barriers = 2 * panels, steps = Problem::panel_steps;
  static constexpr int block_depth = entry_depth;

  // Widening float4 multiplies by 2^126. A scale under 2 can take that in, which saves a fifth of
  // the instructions. So each filling warp flags in the first row's padding if it met a larger one.
  static constexpr bool may_fold = is_same<Stored, e2m1> && is_same<T, bf16> && Words::count == 1;

  // A lane's entries for one piece of K.
  struct Piece {
    u32 words[varies_by_k ? piece_pairs : Weights::slabs][planes];

    // `slab`, `side` and `eighth` place the pair, as for `WeightTile::Piece::pair`.
    template <bool folds>
    CK_DEVICE u32 dequantize(StoredPair<Stored> pair, int slab, int side, int eighth) const {
      u32 own[planes];
      CK_UNROLL
      for (int i = 0; i < planes; ++i) {
        u32 word = words[varies_by_k ? eighth : slab][i];
        if constexpr (folds) word = SmallScales::prepare(word);
        own[i] = varies_by_k ? word : repeat_half(word, side);
      }
      if constexpr (folds) {
        return SmallScales::multiply(pair, own[0]);
      } else if constexpr (has_zero_points) {
        return Words::multiply(Widening<Problem>::Zeros::subtract(pair, own[planes - 1]), own);
      } else {
        return Words::multiply(Widening<Problem>::widen(pair), own);
      }
    }

    // For a loop that promotes.
    CK_DEVICE f32 scale(int slab, int side) const {
      return bit_cast<f32>(pair_up<16>(words[slab][0], side, words[slab][1], side));
    }
  };

  CK_DEVICE ScalePanels(u8* memory, Barrier first)
      : memory_(reinterpret_cast<u16*>(memory)), filled_(first), emptied_(first[panels]) {}

  CK_DEVICE void initialize() const {
    for (int i = 0; i < panels; ++i) {
      filled_[i].initialize(filling_warps);
      emptied_[i].initialize(Problem::consumers * warpgroup_warps);
    }
  }

  // The producer's side, for all its warps but the first.
  CK_DEVICE void fill(const Problem& problem, const Tile& tile) {
    CK_NO_UNROLL
    for (int step = 0; step < tile.k.steps; step += steps) {
      emptied_[position_.stage].wait(position_.phase ^ 1);
      const u32 bits = fill_panel(problem, tile, tile.k.begin + step * step_depth);
      if constexpr (may_fold) {
        const bool is_any_large = any_lane(bits & 0x40004000);
        if (lane_index() == 0) store(large_flags() + thread_index() / wave_size, u16(is_any_large));
      }
      leave_panel(filled_);
    }
  }

  // The consumers' side: where the lane's entries begin in any panel, if it starts at `step`.
  static CK_DEVICE u32 first_entry(int warp, u32 step) {
    const u32 column = Weights::column(warp, 0);
    // Where scales vary by k, a warp's columns share them, and `ldmatrix` repeats one row.
    u32 first = varies_by_k ? column / entry_columns * pitch + lane_index() / 8 * 8 : column;
    first += step * step_depth / entry_depth * (varies_by_k ? 1 : pitch);
    opaque(first);
    return first;
  }

  CK_DEVICE void await_panel() const { filled_[position_.stage].wait(position_.phase); }
  CK_DEVICE void release_panel() { leave_panel(emptied_); }

  CK_DEVICE bool can_fold() const {
    return uniform(load(large_flags() + 1) | load(large_flags() + 2) | load(large_flags() + 3)) ==
           0;
  }

  // The entries for a piece of K, which is counted from one of the panel's steps.
  CK_DEVICE void read(Piece& entries, u32 first_entry, u32 step, int piece) const {
    const u32 k = entry_depth > step_depth
                      ? step / (entry_depth / step_depth)
                      : (step * step_depth + piece * piece_depth) / entry_depth;
    CK_UNROLL
    for (int plane = 0; plane < planes; ++plane) {
      const u16* own = entry(plane, 0, k) + first_entry;
      if constexpr (varies_by_k) {
        const Vec<u32, 4> words = ldmatrix<false>(shared_address(own));
        CK_UNROLL
        for (int i = 0; i < piece_pairs; ++i) entries.words[i][plane] = words[i];
      } else {
        CK_UNROLL
        for (int slab = 0; slab < Weights::slabs; ++slab) {
          const u16* two = own + slab * Weights::slab_columns;
          entries.words[slab][plane] = load(reinterpret_cast<const u32*>(two));
        }
      }
    }
  }

 private:
  u16* memory_;
  Barrier filled_, emptied_;
  RingPosition<panels> position_;

  // Both coordinates count entries.
  CK_DEVICE u16* entry(int plane, u32 column, u32 k) const {
    u16* first = memory_ + (position_.stage * planes + plane) * plane_size;
    return first + (varies_by_k ? column * pitch + k : k * pitch + column);
  }

  CK_DEVICE u16* large_flags() const { return entry(0, 0, 0) + pitch - padding; }

  CK_DEVICE void leave_panel(Barrier barriers) {
    sync_wave();
    if (lane_index() == 0) barriers[position_.stage].arrive();
    position_.advance();
  }

  // Threads take runs along the stored rows.
  static constexpr bool k_major = Factors<Problem>::b_k_major;
  static constexpr int block_columns = scale_columns<Problem>;
  static constexpr int run = Problem::entry_run;
  static constexpr int across = Problem::tile_n / entry_columns, along = depth / entry_depth;
  static constexpr int runs = across * along / run;  // of one matrix
  static constexpr int threads = filling_warps * wave_size;
  // So many loads of each matrix are in flight together.
  static constexpr int batch =
      min(ceil_div(runs, threads), (run > 1 ? 4 : 6) / Problem::accumulators);

  struct Place {
    u32 column, k;  // in entries

    CK_DEVICE explicit Place(u32 number)
        : column(k_major ? number * run / along : number * run % across),
          k(k_major ? number * run % along : number * run / across) {}
  };

  struct Loaded {
    Run<Scale, run> scales;
    Run<Zero, run> zero_points;
  };

  // Returns the bits that are set in any pair of this thread's scales.
  CK_DEVICE u32 fill_panel(const Problem& problem, const Tile& tile, int first_k) const {
    u32 bits = 0;
    CK_NO_UNROLL
    for (int first = thread_index() - wave_size; first < runs; first += batch * threads) {
      const auto for_each_run = [&](auto body) {
        CK_UNROLL
        for (int i = 0; i < batch * Problem::accumulators; ++i) {
          const int number = first + i % batch * threads;
          body(i, i / batch, Place(min(number, runs - 1)), number < runs);
        }
      };
      Loaded loaded[batch * Problem::accumulators];
      for_each_run([&](int i, int which, Place place, bool) {
        loaded[i] = fetch(problem, tile, which, tile.column + place.column * entry_columns,
                          first_k + place.k * entry_depth);
      });
      for_each_run([&](int i, int which, Place place, bool exists) {
        if (exists) bits |= put(loaded[i], entry(0, which * across + place.column, place.k));
      });
    }
    return bits;
  }

  // Beyond the edges a scale has no bits set, so that it is finite.
  static CK_DEVICE Loaded fetch(const Problem& problem, const Tile& tile, int which, int column,
                                int k) {
    const int columns = int(problem.n) - column, depths = tile.k.end - k;
    const bool exists = columns > 0 && depths > 0;
    const int count = !exists ? 0 : k_major ? ceil_div(u32(depths), entry_depth) : columns;
    const auto read = [&](const auto& map) {
      return map.template read<run>(u32(column) / block_columns, u32(k) / Problem::b_scale_block,
                                    count);
    };
    Loaded loaded = {read(maps_of(problem, tile).b_scales(which))};
    if constexpr (has_zero_points) {
      loaded.zero_points = read(maps_of(problem, tile).b_zero_points(which));
    }
    return loaded;
  }

  static CK_DEVICE u32 put(const Loaded& loaded, u16* to) {
    constexpr int pairs = ceil_div(run, 2);
    Vec<u32, pairs> words[planes];
    u32 bits = 0;
    CK_UNROLL
    for (int i = 0; i < pairs; ++i) {
      const auto own = Words::of(loaded.scales, i);
      bits |= own[0];
      CK_UNROLL
      for (int plane = 0; plane < Words::count; ++plane) words[plane][i] = own[plane];
      if constexpr (has_zero_points) {
        words[planes - 1][i] =
            Widening<Problem>::Zeros::prepare(pair_of<run>(loaded.zero_points, i));
      }
    }
    CK_UNROLL
    for (int plane = 0; plane < planes; ++plane, to += plane_size) {
      if constexpr (run > 1 && k_major == varies_by_k) {
        constexpr int parts = ceil_div(pairs, 4);
        CK_UNROLL
        for (int i = 0; i < parts; ++i) {
          store_vec(reinterpret_cast<u32*>(to) + 4 * i, split<parts>(words[plane])[i]);
        }
      } else {
        CK_UNROLL
        for (int i = 0; i < run; ++i) store(to + i * pitch, u16(words[plane][i / 2] >> i % 2 * 16));
      }
    }
    return bits;
  }
};

}  // namespace ck::hopper
