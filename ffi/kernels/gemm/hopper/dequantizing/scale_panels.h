// Brings the scales and zero points of quantized weights to the consumers, ready for arithmetic on
// pairs of 16-bit floats.
//
// TMA could not: they come in any type and alignment, and a step needs only a few bytes of each
// row. So the producer's idle warps fill a *panel* in shared memory for several steps at once,
// while the consumers read the one before.

#pragma once

#include "arch/hopper/ring.h"
#include "kernels/gemm/hopper/block_scales.h"
#include "kernels/gemm/hopper/dequantizing/weight_tile.h"

namespace ck::hopper {

// How a scale becomes 16-bit words, and how those multiply a pair of T.
template <class T, class Scale>
struct ScaleWords {
  static constexpr bool is_exact = is_same<Scale, T> || (is_same<T, bf16> && sizeof(Scale) == 1);
  static constexpr int count = is_exact ? 1 : 2;

  static_assert(is_exact || is_same<T, bf16>, "the scales may lie beyond float16's range");

  // A rounded scale would put the same error into a whole block, so a second word holds the rest.
  static CK_DEVICE Vec<u32, count> of(const Vec<f32, 2>& scales) {
    if constexpr (is_exact) {
      return {pack_exactly<T>(scales)};
    } else {
      const u32 upper = pair_up<16>(bit_cast<u32>(scales[0]), 1, bit_cast<u32>(scales[1]), 1);
      const Vec<f32, 2> kept = unpack_halves<T>(upper);
      const Vec<f32, 2> rest = {scales[0] - kept[0], scales[1] - kept[1]};
      return {upper, bit_cast<u32>(convert<T>(rest))};
    }
  }

  static CK_DEVICE u32 multiply(u32 pair, const u32* words) {
    if constexpr (is_exact) return multiply_halves<T>(pair, words[0]);
    return multiply_halves<T>(pair, words[0], multiply_halves<T>(pair, words[count - 1]));
  }
};

// For weights whose scales, if any, the epilogue applies.
template <class Problem>
struct NoScales {
  static constexpr int bytes = 0, barriers = 0, steps = 1 << 30;

  struct Piece {
    CK_DEVICE u32 dequantize(StoredPair<typename Problem::B> pair, int, int, int) const {
      return widen_pair<typename Problem::A>(pair);
    }
  };

  CK_DEVICE NoScales(u8*, Barrier) {}
  CK_DEVICE void initialize() const {}
  CK_DEVICE void fill(const Problem&, const Tile&) {}
  static CK_DEVICE u32 first_entry(int) { return 0; }
  CK_DEVICE void await_panel() const {}
  CK_DEVICE void release_panel() {}
  CK_DEVICE void read(Piece&, u32, u32, int) const {}
};

template <class Problem>
class ScalePanels {
  using T = typename Problem::A;
  using Stored = typename Problem::B;
  using Weights = WeightTile<Problem>;
  using Words = ScaleWords<T, typename Problem::BScale::Element>;
  using Zero = Conditional<Problem::has_zero_points, typename Problem::BZeroPoint::Element, i8>;
  using Zeros = ZeroPoints<T, Stored, Zero>;

  // An entry serves `entry_columns` x `entry_depth` weights, and one of those is 1. A panel's rows
  // run along that axis: along K in the gradient of a layer's input, and otherwise along N.
  static constexpr int entry_columns = Problem::entry_columns, entry_depth = Problem::entry_depth;
  static constexpr bool varies_by_k = entry_depth == 1;
  static constexpr int step_depth = Schedule<Problem>::step_depth;
  static constexpr int depth = Problem::panel_steps * step_depth;
  static constexpr int rows = varies_by_k ? Weights::width / entry_columns : depth / entry_depth;
  // The padding spreads a column of entries over the banks.
  static constexpr int pitch = (varies_by_k ? depth : Weights::width) + 8;

  // Each of a scale's words has a plane, and so have the zero points.
  static constexpr int planes = Words::count + Problem::has_zero_points;
  static constexpr int plane_size = rows * pitch, panels = 2;
  static constexpr int filling_warps = warpgroup_warps - 1;

 public:
  static constexpr int bytes = ceil_div(panels * planes * plane_size * 2, 1024) * 1024;
  static constexpr int barriers = 2 * panels, steps = Problem::panel_steps;

  // A lane's entries for one piece of K.
  struct Piece {
    u32 words[varies_by_k ? piece_pairs : Weights::slabs][planes];

    // The arguments after `pair` are those that gave it.
    CK_DEVICE u32 dequantize(StoredPair<Stored> pair, int slab, int side, int eighth) const {
      u32 own[planes];
      CK_UNROLL
      for (int i = 0; i < planes; ++i) {
        own[i] = varies_by_k ? words[eighth][i] : repeat_half(words[slab][i], side);
      }
      if constexpr (Problem::has_zero_points) {
        return Words::multiply(Zeros::subtract(pair, own[planes - 1]), own);
      } else {
        return Words::multiply(widen_pair<T>(pair), own);
      }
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
      emptied_[position_.stage].wait(position_.lap ^ 1);
      fill_panel(problem, tile, tile.k.begin + step * step_depth);
      leave_panel(filled_);
    }
  }

  // The consumers' side: where the lane's entries begin in any panel.
  static CK_DEVICE u32 first_entry(int warp) {
    const u32 column = Weights::column(warp, 0);
    // Where scales vary by k, a warp's columns share them, and `ldmatrix` reads one row eight
    // times.
    u32 first = varies_by_k ? column / entry_columns * pitch + lane_index() / 8 * 8 : column;
    opaque(first);
    return first;
  }

  CK_DEVICE void await_panel() const { filled_[position_.stage].wait(position_.lap); }
  CK_DEVICE void release_panel() { leave_panel(emptied_); }

  // The entries for a piece of one of the panel's steps, unless they are those of the piece before.
  CK_DEVICE void read(Piece& entries, u32 first_entry, u32 step, int piece) const {
    if (piece > 0 && entry_depth >= step_depth) return;
    const u32 k = entry_depth > step_depth
                      ? step / (entry_depth / step_depth)
                      : (step * step_depth + piece * piece_depth) / entry_depth;
    CK_UNROLL
    for (int plane = 0; plane < planes; ++plane) {
      const u16* own = entry(plane, 0, k) + first_entry;
      if constexpr (varies_by_k) {
        const Vec<u32, 4> words = load_matrices<false>(shared_address(own));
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

  CK_DEVICE void leave_panel(Barrier barriers) {
    sync_wave();
    if (lane_index() == 0) barriers[position_.stage].arrive();
    position_.advance();
  }

  // Threads take runs along the stored rows.
  static constexpr bool k_major = ScaleLayout<Problem>::b_k_major;
  static constexpr int block_columns = ScaleLayout<Problem>::columns;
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
    Run<typename Problem::BScale::Element, run> scales;
    Run<Zero, run> zero_points;
  };

  CK_DEVICE void fill_panel(const Problem& problem, const Tile& tile, int first_k) const {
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
        if (exists) put(loaded[i], entry(0, which * across + place.column, place.k));
      });
    }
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
    Loaded loaded = {read(b_scale_map(problem, tile, which))};
    if constexpr (Problem::has_zero_points) {
      loaded.zero_points = read(b_zero_point_map(problem, tile, which));
    }
    return loaded;
  }

  static CK_DEVICE void put(const Loaded& loaded, u16* to) {
    constexpr int pairs = ceil_div(run, 2);
    const auto scales = convert<f32>(loaded.scales);
    const u32 zero_points = bit_cast<Unsigned<sizeof(loaded.zero_points)>>(loaded.zero_points);
    Vec<u32, pairs> words[planes];
    CK_UNROLL
    for (int i = 0; i < pairs; ++i) {
      const int first = 2 * i, second = min(first + 1, run - 1);
      const auto own = Words::of({scales[first], scales[second]});
      CK_UNROLL
      for (int plane = 0; plane < Words::count; ++plane) words[plane][i] = own[plane];
      if constexpr (Problem::has_zero_points) {
        words[planes - 1][i] = Zeros::prepare({zero_points, first, zero_points, second});
      }
    }
    CK_UNROLL
    for (int plane = 0; plane < planes; ++plane, to += plane_size) {
      if constexpr (run > 1 && k_major == varies_by_k) {
        store_vec(reinterpret_cast<u32*>(to), words[plane]);
      } else {
        CK_UNROLL
        for (int i = 0; i < run; ++i) store(to + i * pitch, u16(words[plane][i / 2] >> i % 2 * 16));
      }
    }
  }
};

}  // namespace ck::hopper
