// A stage's quantized weights: how TMA brings them, and which of them each lane dequantizes.
//
// They become `wgmma`'s register operand, whose rows are then columns of B. A lane needs two such
// rows in each slab, and of every eight values of K the pair from `lane % 4 * 2` on. The pairs are
// fixed, since they meet A's. The rows are ours to choose, and are chosen so that the weights need
// no packing beforehand: a lane's two are neighbours.

#pragma once

#include "arch/matrix/nvidia.h"
#include "arch/widening.h"
#include "kernels/gemm/hopper/loader.h"

namespace ck::hopper {

// A warpgroup dequantizes this much of K at a time, for two instructions. One scale covers it.
constexpr int piece_depth = 32;
constexpr int piece_pairs = piece_depth / 8;  // of a lane, in one column

// Loads one matrix's part of a stage. To TMA, the matrix is one of bytes.
template <class Problem>
struct WeightLoader {
  using Map = typename Problem::BMap;

  static constexpr bool k_major = Map::k_major;
  static constexpr int bits = bits_of<typename Problem::B>;
  static constexpr int depth = Schedule<Problem>::step_depth;
  static constexpr int bytes = Problem::tile_n * depth * bits / 8;
  static constexpr int box_lines = Problem::b_box, box_bytes = box_lines * depth * bits / 8;
  static constexpr int row_bytes = (k_major ? depth : box_lines) * bits / 8;

  static_assert(Problem::cluster_m == 1, "weights are too small to be worth a multicast");

  static CK_DEVICE void load(SharedAddress to, const Map& map, int first, int, int k,
                             Barrier filled, int) {
    CK_UNROLL
    for (int box = 0; box < Problem::tile_n / box_lines; ++box) {
      const u32 line = first + box * box_lines;
      map.template copy_box<false>(k_major ? line : line / (8 / bits),
                                   k_major ? u32(k) / (8 / bits) : k, to + box * box_bytes, filled,
                                   0);
    }
  }

  // Where an aligned run of 16 bytes lies. `column` runs on through both matrices of a pair.
  static CK_DEVICE u32 offset(u32 column, u32 k) {
    if constexpr (k_major) return swizzled<row_bytes>(column, k * bits / 8);
    return column / box_lines * box_bytes + swizzled<row_bytes>(k, column % box_lines * bits / 8);
  }
};

// One lane's columns of a tile. Each warp has 16 for each slab.
template <class Problem>
class WeightTile {
  using Loader = WeightLoader<Problem>;
  using Stored = typename Problem::B;

  static constexpr int bits = Loader::bits;
  // `ldmatrix` moves 16 bits, so a lane gets four neighbours. With one slab it leaves two of them
  // to the next warp.
  static constexpr bool comes_in_fours = bits == 4 && !Loader::k_major;

 public:
  static constexpr int width = Problem::tile_n * Problem::accumulators;
  static constexpr int warps = Problem::consumers / Problem::k_parts * warpgroup_warps;
  static constexpr int slabs = width / (16 * warps);
  static_assert(slabs == 1 || slabs == 2);

  // The lane's weights in one piece of K, still packed.
  struct Piece {
    u32 words[slabs * bits / 2];

    // In the lane's column `2 * slab + side`, the pair of the eight values numbered `eighth`.
    CK_DEVICE StoredPair<Stored> pair(int slab, int side, int eighth) const {
      constexpr int per_word = 32 / bits;
      if constexpr (Loader::k_major) {
        const int at = ((2 * slab + side) * piece_pairs + eighth) * 2;
        return {words[at / per_word], at % per_word, words[at / per_word], at % per_word + 1};
      } else {
        // The two halves of a word are the two values of K.
        const int at = 2 * (comes_in_fours ? eighth * slabs + slab : slab * piece_pairs + eighth);
        const int i = (at + side) % (per_word / 2);
        const u32 word = words[at / (per_word / 2)];
        return {word, i, word, i + per_word / 2, true};
      }
    }
  };

  // `warp` counts the `warps` that share the columns.
  CK_DEVICE explicit WeightTile(u32 warp) {
    if constexpr (Loader::k_major) {
      CK_UNROLL
      for (int side = 0; side < 2; ++side) {
        offsets_[side] = Loader::offset(column(warp, 0) + side, 0);
      }
      selector_ = bits == 4 ? 0x40 + lane_index() % 4 * 0x11 : 0x10 + lane_index() % 4 * 0x22;
    } else {
      const u32 first = comes_in_fours ? warp * slabs / 2 * 32 : warp * slabs * 16;
      offsets_[0] = Loader::offset(first, lane_index());
      selector_ = 0x6240 + warp % 2 * 0x1111;
    }
    // Or the compiler would derive them again in every step.
    for (int i = 0; i <= Loader::k_major; ++i) opaque(offsets_[i]);
    opaque(selector_);
  }

  // The first of the lane's two columns in a slab.
  static CK_DEVICE u32 column(u32 warp, int slab) {
    const u32 own = lane_index() / 4, number = warp * slabs + slab;
    return comes_in_fours ? number / 2 * 32 + own * 4 + number % 2 * 2 : number * 16 + own * 2;
  }
  static constexpr int slab_columns = comes_in_fours ? 2 : 16;  // from one slab's to the next's

  // Reads the piece from `k` on of a stage's weights.
  CK_DEVICE Piece read(const u8* weights, int k) const {
    if constexpr (Loader::k_major) {
      return read_along_k(weights, k);
    } else {
      return read_across_k(shared_address(weights) + k * Loader::row_bytes);
    }
  }

 private:
  u32 offsets_[2];  // of the lane's first runs. Later ones in a row differ by a swizzled bit
  u32 selector_;    // of its own bytes in two words

  CK_DEVICE Piece read_across_k(SharedAddress rows) const {
    Vec<Vec<u32, 4>, comes_in_fours ? 1 : slabs> loaded;
    CK_UNROLL
    for (int i = 0; i < (comes_in_fours ? 1 : slabs); ++i) {
      loaded[i] = ldmatrix<true>(rows + (offsets_[0] ^ 16 * i));
    }
    if constexpr (comes_in_fours && slabs == 1) {
      return {permute_bytes(loaded[0][0], loaded[0][1], selector_),
              permute_bytes(loaded[0][2], loaded[0][3], selector_)};
    } else {
      return bit_cast<Piece>(loaded);
    }
  }

  // The four lanes of a column all read its values, and each keeps its own pairs.
  CK_DEVICE Piece read_along_k(const u8* weights, int k) const {
    constexpr int runs = piece_depth * bits / 128;
    Piece piece;
    CK_UNROLL
    for (int i = 0; i < 2 * slabs * runs; ++i) {
      const int slab = i / runs / 2, side = i / runs % 2, byte = k * bits / 8 + i % runs * 16;
      const u8* from = weights + (offsets_[side] ^ byte) + slab * slab_columns * Loader::row_bytes;
      const auto run = load_vec<4>(reinterpret_cast<const u32*>(from));
      piece.words[i] = permute_bytes(permute_bytes(run[0], run[1], selector_),
                                     permute_bytes(run[2], run[3], selector_), 0x5410);
    }
    return piece;
  }
};

}  // namespace ck::hopper
