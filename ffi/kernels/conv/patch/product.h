// One wave's product on a patch: `bands` of a unit's rows, which are windows, by all the block's
// columns in every class. Each group has its own, whose K runs over taps and channels together.

#pragma once

#include "kernels/conv/patch/slab.h"
#include "kernels/conv/patch/taps.h"

namespace ck::conv {

template <class Problem>
class PatchProduct {
  using Unit = typename Problem::Unit;
  using T = typename Unit::A;
  using Fragment = typename Unit::FragmentA;
  using K = Taps<Problem>;
  static constexpr int groups = Problem::block_groups, columns = Problem::block_columns;
  static constexpr int across = ceil_div(columns, Unit::columns), bands = Problem::bands;
  static constexpr int padded = Problem::Image::padded;
  static constexpr bool uses_ldmatrix = Unit::has_ldmatrix && padded * sizeof(T) % 16 == 0;
  static constexpr int lines = uses_ldmatrix ? 1 : Unit::a_lines;

 public:
  using Image = Patch<T, typename Problem::Image>;

  // A tile's windows.
  static constexpr u32 height = Problem::height().tile / Problem::height().up;
  static constexpr u32 width = Problem::width().tile / Problem::width().up;
  static constexpr u32 windows = Problem::depth().tile / Problem::depth().up * height * width;

  CK_DEVICE PatchProduct(Image& image, const K& taps, u32 first_window) {
    CK_UNROLL
    for (int i = 0; i < bands * lines; ++i) {
      const int row = uses_ldmatrix ? lane_index() % 16 : Unit::a_row(lane_index(), i % lines);
      const u32 window = min(first_window + i / lines * Unit::rows + row, windows - 1);
      windows_[i / lines][i % lines] =
          image.at(window_offset<Problem>(Point::at(window, height, width)));
    }
    constexpr int together = Problem::unrolled_steps, turns = K::whole_steps / together;
    CK_NO_UNROLL
    for (u32 turn = 0; turn < turns; ++turn) {
      CK_UNROLL
      for (int step = 0; step < together; ++step) {
        add_step(image, taps, turn * together + step, true);
      }
    }
    CK_UNROLL
    for (int step = turns * together; step < K::steps; ++step) {
      add_step(image, taps, step, step < K::whole_steps);
    }
  }

  // Writes the sums of one band and class, without the columns that only fill a unit.
  template <int band, int which>
  CK_DEVICE void fill(Slab<Problem>& slab) const {
    constexpr int run = min(min(Unit::output_run, Slab<Problem>::chunk), columns & -columns);
    CK_UNROLL
    for (int tile = 0; tile < groups * across; ++tile) {
      const int group = tile / across, j = tile % across;
      const auto runs = split<Unit::outputs / run>(sums_[which][band][group][j]);
      CK_UNROLL
      for (int e = 0; e < Unit::outputs; e += run) {
        const int column = j * Unit::columns + Unit::c_column(lane_index(), e);
        if (column >= columns) continue;
        slab.write(Unit::c_row(lane_index(), e), group * columns + column, runs[e / run]);
      }
    }
  }

 private:
  // A step `is_whole` unless it runs past the last tap.
  CK_DEVICE void add_step(Image& image, const K& taps, u32 step, bool is_whole) {
    const auto offsets = uses_ldmatrix ? taps.chunk_offsets(step) : taps.offsets(step);
    CK_UNROLL
    for (int group = 0; group < groups; ++group) {
      Fragment a[bands];
      CK_UNROLL
      for (int i = 0; i < bands; ++i) {
        a[i] = gather([&](int line, int piece) {
          const bool exists = is_whole || offsets[piece] != Image::nowhere;
          const u8* pixel = reinterpret_cast<const u8*>(windows_[i][line]) + offsets[piece];
          return (exists ? reinterpret_cast<const T*>(pixel) : image.at_or_zeros(Image::nowhere)) +
                 group * padded;
        });
      }
      CK_UNROLL
      for (int tile = 0; tile < K::classes * across; ++tile) {
        const int which = tile / across, j = tile % across;
        if (!K::takes(which, step)) continue;
        const int first = j * Unit::columns, own = Unit::b_column(lane_index());
        const int column = first + Unit::columns <= columns ? own : min(own, columns - 1 - first);
        const auto b = taps.weights(column, group * columns + first, which, step);
        CK_UNROLL
        for (int i = 0; i < bands; ++i) Unit::multiply(a[i], b, sums_[which][i][group][j]);
      }
    }
  }

  template <class Address>
  static CK_DEVICE Fragment gather(const Address& address) {
    if constexpr (uses_ldmatrix) {
      return fragment_a<Unit>(ldmatrix<false>(address(0, 0)));
    } else {
      Fragment fragment;
      CK_UNROLL
      for (int line = 0; line < lines; ++line) {
        Vec<Vec<T, K::piece>, K::pieces> pieces;
        CK_UNROLL
        for (int i = 0; i < K::pieces; ++i) pieces[i] = load_vec<K::piece>(address(line, i));
        fragment[line] = Unit::round(join(pieces));
      }
      return fragment;
    }
  }

  const T* windows_[bands][lines];  // this lane's
  typename Unit::FragmentC sums_[K::classes][bands][groups][across] = {};
};

}  // namespace ck::conv
