// One wave's share of a block's tile: a grid of matrix-unit tiles, fed from shared memory.

#pragma once

#include "arch/matrix_unit.h"
#include "kernels/gemm/matrix.h"
#include "kernels/gemm/tiled/shared_tile.h"

namespace ck {

// The waves take turns along M, a unit's rows at a time, so that the accumulators at one index
// `i` of all waves form a band of whole rows. Along N each wave has one range.
template <class Problem>
class WaveProduct {
  using Unit = typename Problem::Unit;
  static constexpr int count = Problem::accumulators;
  static constexpr int waves_n = Problem::threads / wave_size / Problem::waves_m;

 public:
  // A lane reads the fragments of several instructions at once, up to 16 bytes.
  static constexpr int pack = Problem::pack;
  static constexpr int step_depth = pack * Unit::depth;
  using PackA = Vec<typename Unit::FragmentA, pack>;
  using PackB = Vec<typename Unit::FragmentB, pack>;

  static constexpr int band_rows = Problem::waves_m * Unit::rows;
  static constexpr int bands = Problem::tile_m / band_rows;
  static constexpr int across = Problem::tile_n / (waves_n * Unit::columns);

  template <class T>
  using Sums = Vec<T, Unit::outputs>[count][bands][across];

  CK_DEVICE WaveProduct()
      : lane_(thread_index() % u32{wave_size}),
        first_row_(wave() / waves_n % Problem::waves_m * Unit::rows),
        first_column_(wave() % waves_n * across * Unit::columns) {}

  // Sum `e` of the unit tile (i, j) lies in the block's tile at this lane's own place plus a step.
  CK_DEVICE int own_row() const { return first_row_ + Unit::c_row(lane_, 0); }
  CK_DEVICE int own_column() const { return first_column_ + Unit::c_column(lane_, 0); }
  static CK_DEVICE int row_step(int i, int e) { return i * band_rows + Unit::c_row(0, e); }
  static CK_DEVICE int column_step(int j, int e) {
    return j * Unit::columns + Unit::c_column(0, e);
  }

  // Calls `body(which, i, j, e)` for each of a lane's sums.
  template <class Body>
  static CK_DEVICE void for_each_sum(const Body& body) {
    CK_UNROLL
    for (int tile = 0; tile < count * bands * across; ++tile) {
      CK_UNROLL
      for (int e = 0; e < Unit::outputs; ++e) {
        body(tile / (bands * across), tile / across % bands, tile % across, e);
      }
    }
  }

  // Adds the products over `depth` values of k, from `first_k` on.
  template <int depth, class TileA, class TileB>
  CK_DEVICE void multiply(TileA& tile_a, TileB (&tiles_b)[count], int first_k,
                          Sums<typename Unit::Accumulator>& sums) const {
    CK_UNROLL
    for (int step = 0; step < depth / step_depth; ++step) {
      // RDNA 3's WMMA has large fragments. The compiler may read two steps' at once, and spill.
      if (Unit::k_groups == 1 && Unit::k_per_lane == 16 && step > 0) sched_barrier();
      const int k = first_k + step * step_depth;
      PackA a[bands];
      CK_UNROLL
      for (int i = 0; i < bands; ++i) a[i] = read_band(tile_a, i, k);
      CK_UNROLL
      for (int which = 0; which < count; ++which) {
        PackB b[across];
        read_b(tiles_b[which], k, b);
        add_products(a, b, sums[which]);
      }
    }
  }

  // The fragments of one band of A, or one strip of B, from `k` on.
  template <class Tile>
  CK_DEVICE PackA read_band(Tile& tile, int i, int k) const {
    return read_a(tile, {i * band_rows, k});
  }

  template <class Tile>
  CK_DEVICE PackB read_strip(Tile& tile, int j, int k) const {
    const Place step = {j * Unit::columns, k};
    return bit_cast<PackB>(read_lines(tile, first_column_, Unit::b_column(lane_), step));
  }

 private:
  static CK_DEVICE u32 wave() { return thread_index() / u32{wave_size}; }

  // Successive instructions go to different sums, so that none waits for the one before.
  static CK_DEVICE void add_products(const PackA (&a)[bands], const PackB (&b)[across],
                                     typename Unit::FragmentC (&sums)[bands][across]) {
    CK_UNROLL
    for (int p = 0; p < pack; ++p) {
      CK_UNROLL
      for (int i = 0; i < bands; ++i) {
        CK_UNROLL
        for (int j = 0; j < across; ++j) Unit::multiply(a[i][p], b[j][p], sums[i][j]);
      }
    }
  }

  template <class Tile>
  CK_DEVICE PackA read_a(Tile& tile, Place step) const {
    if constexpr (Unit::has_ldmatrix) {
      const Vec<u32, 4> words = read_square(tile, first_row_, step, lane_ / 8 % 2, lane_ / 16);
      return bit_cast<PackA>(fragment_a<Unit>(words));
    } else {
      return bit_cast<PackA>(read_lines(tile, first_row_, Unit::a_row(lane_, 0), step));
    }
  }

  template <class Tile>
  CK_DEVICE void read_b(Tile& tile, int k, PackB (&b)[across]) const {
    CK_UNROLL
    for (int j = 0; j < across; j += Unit::has_ldmatrix ? 2 : 1) {
      const Place step = {j * Unit::columns, k};
      if constexpr (Unit::has_ldmatrix) {
        const auto two =
            split<2>(read_square(tile, first_column_, step, lane_ / 16, lane_ / 8 % 2));
        b[j] = bit_cast<PackB>(two[0]);
        b[j + 1] = bit_cast<PackB>(two[1]);
      } else {
        b[j] = read_strip(tile, j, k);
      }
    }
  }

  // This lane's values of k, in its `line` of the unit's, which start at `first`.
  template <class Tile>
  CK_DEVICE auto read_lines(Tile& tile, int first, int line, Place step) const {
    constexpr int length = pack * Unit::k_per_lane;
    const int k = Unit::k_group(lane_) * length;
    if constexpr (Tile::is_k_major) {
      return tile.template read<length>({first + line, k}, step);
    } else {
      static_assert(length == 8);
      const Place own = {first + line % 4 * 4, k + line / 4};
      auto low = load_transposed(tile.at(own, step));
      auto high = load_transposed(tile.at(own, {step.line, step.k + 4}));
      return Vec<decltype(low), 2>{{low, high}};
    }
  }

  // 16 lines by 32 bytes of k, as four matrices. This lane names a row of the given quarter.
  template <class Tile>
  CK_DEVICE Vec<u32, 4> read_square(Tile& tile, int line, Place step, int line_half,
                                    int k_half) const {
    Place own = {line + 8 * line_half, Tile::chunk * k_half};
    (Tile::is_k_major ? own.line : own.k) += lane_ % 8;
    return ldmatrix<!Tile::is_k_major>(tile.at(own, step));
  }

  const u32 lane_;
  const int first_row_;
  const int first_column_;
};

}  // namespace ck
