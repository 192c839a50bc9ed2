// The weight gradient of a convolution whose groups have few channels. A block brings in a patch of
// the image and the cotangent of its windows, tile after tile, and keeps its sums in registers. It
// stores them as one part of a split product.
//
// `_plan/conv/patch.py` generates `Problem`.

#pragma once

#include "kernels/conv/patch/patch.h"
#include "kernels/gemm/epilogue.h"

namespace ck::conv {

// One wave's product, in one group: `bands` of a unit's rows, which are taps and their padded
// channels, by the block's columns. K runs over a tile's windows.
template <class Problem>
class TapProduct {
  using Unit = typename Problem::Unit;
  using T = typename Unit::A;
  using Layout = typename Problem::Image;
  static constexpr int bands = Problem::bands, columns = Problem::block_columns;
  static constexpr int across = ceil_div(columns, Unit::columns);
  static constexpr u32 height = Problem::height().tile, width = Problem::width().tile;
  static constexpr u32 windows = Problem::depth().tile * height * width;

  // Where a transposing load takes several pixels at once, a line of taps is padded to whole loads.
  static constexpr u32 line_taps = Problem::line_taps;
  static constexpr u32 taps = Problem::depth().taps * Problem::height().taps * line_taps;

  // Both factors lie with K slowest, which only `ldmatrix` can transpose.
  static constexpr bool transposes = Unit::has_ldmatrix && sizeof(T) == 2;
  static constexpr int lines = transposes ? 1 : Unit::a_lines;

 public:
  using Image = Patch<T, Layout>;
  using Cotangent = Patch<T, typename Problem::Cotangent>;

  CK_DEVICE TapProduct() {
    CK_UNROLL
    for (int i = 0; i < bands * lines; ++i) {
      const int own = transposes ? lane_index() / 8 % 2 * 8 : Unit::a_row(lane_index(), i % lines);
      const u32 row = first_row() + i / lines * Unit::rows + own, tap = row / Layout::padded;
      const Point p = Point::at(tap, Problem::height().taps, line_taps);
      const u32 offset = Image::offset(p, group() * Layout::padded + row % Layout::padded);
      taps_[i / lines][i % lines] = tap < taps ? offset : Image::nowhere;
    }
  }

  CK_DEVICE void add(Image& image, Cotangent& cotangent, const Box& out) {
    if constexpr (transposes) {
      for (u32 k = 0; k < windows; k += Unit::depth) step_transposing(image, cotangent, out, k);
    } else {
      CK_NO_UNROLL
      for (u32 k = 0; k < windows; k += Unit::depth) step_gathering(image, cotangent, out, k);
    }
  }

  CK_DEVICE void write(const Epilogue<Problem>& parts, u32 first_column) const {
    constexpr int run = min(Unit::output_run, columns & -columns);
    CK_UNROLL
    for (int i = 0; i < bands * across; ++i) {
      const auto runs = split<Unit::outputs / run>(sums_[i / across][i % across]);
      CK_UNROLL
      for (int e = 0; e < Unit::outputs; e += run) {
        const u32 row = first_row() + i / across * Unit::rows + Unit::c_row(lane_index(), e);
        const u32 tap = row / Layout::padded, channel = row % Layout::padded;
        const int column = i % across * Unit::columns + Unit::c_column(lane_index(), e);
        const u32 x = tap % line_taps, stored_tap = tap / line_taps * Problem::width().taps + x;
        if (tap >= taps || x >= Problem::width().taps) continue;
        if (channel >= Layout::channels || column >= columns) continue;
        parts.template write_result<0>(stored_tap * Layout::channels + channel,
                                       first_column + group() * columns + column, runs[e / run]);
      }
    }
  }

 private:
  static CK_DEVICE u32 wave() { return thread_index() / u32{wave_size}; }
  static CK_DEVICE u32 group() { return wave() % Problem::block_groups; }
  static CK_DEVICE u32 first_row() { return wave() / Problem::block_groups * bands * Unit::rows; }

  static CK_DEVICE u32 in_image(const Box& out, u32 window) {
    const Point p = Point::at(window, height, width);
    return window < windows && out.contains(p.z, p.y, p.x) ? window_offset<Problem>(p)
                                                           : Image::nowhere;
  }

  // Windows past the tile's last lie past the patch, and so read zeros.
  static CK_DEVICE const T* in_cotangent(Cotangent& cotangent, u32 window, int column) {
    constexpr int padded = Problem::Cotangent::padded;
    const T* pixel = cotangent.at_or_zeros(window * Problem::Cotangent::pitch * sizeof(T));
    return pixel + group() * padded + min(column, padded - (transposes ? 8 : 1));
  }

  CK_DEVICE void step_transposing(Image& image, Cotangent& cotangent, const Box& out, u32 k) {
    const u32 lane = lane_index(), window = in_image(out, k + lane % 8 + lane / 16 * 8);
    typename Unit::FragmentB b[across];
    CK_UNROLL
    for (int j = 0; j < across; j += 2) {
      const T* row = in_cotangent(cotangent, k + lane % 16, (j + lane / 16) * Unit::columns);
      const auto two = split<2>(ldmatrix<true>(row));
      b[j] = bit_cast<typename Unit::FragmentB>(two[0]);
      if (j + 1 < across) b[j + 1] = bit_cast<typename Unit::FragmentB>(two[1]);
    }
    CK_UNROLL
    for (int i = 0; i < bands; ++i) {
      add_band(i, fragment_a<Unit>(ldmatrix<true>(image.at_or_zeros(window + taps_[i][0]))), b);
    }
  }

  CK_DEVICE void step_gathering(Image& image, Cotangent& cotangent, const Box& out, u32 k) {
    const u32 first = k + Unit::k_group(lane_index()) * Unit::k_per_lane;
    typename Unit::FragmentB b[across];
    CK_UNROLL
    for (int j = 0; j < across; ++j) {
      const int column = j * Unit::columns + Unit::b_column(lane_index());
      b[j] = along_k([&](int e) { return in_cotangent(cotangent, first + e, column); });
    }
    u32 own[Unit::k_per_lane];
    CK_UNROLL
    for (int e = 0; e < Unit::k_per_lane; ++e) own[e] = in_image(out, first + e);
    CK_UNROLL
    for (int i = 0; i < bands; ++i) {
      typename Unit::FragmentA a;
      CK_UNROLL
      for (int line = 0; line < lines; ++line) {
        a[line] = along_k([&](int e) { return image.at_or_zeros(own[e] + taps_[i][line]); });
      }
      add_band(i, a, b);
      sched_barrier();  // a register for each value of every band would be too many
    }
  }

  CK_DEVICE void add_band(int i, const typename Unit::FragmentA& a,
                          const typename Unit::FragmentB (&b)[across]) {
    CK_UNROLL
    for (int j = 0; j < across; ++j) Unit::multiply(a, b[j], sums_[i][j]);
  }

  template <class Address>
  static CK_DEVICE Vec<T, Unit::k_per_lane> along_k(const Address& address) {
    Vec<Vec<T, 1>, Unit::k_per_lane> values;
    CK_UNROLL
    for (int e = 0; e < Unit::k_per_lane; ++e) values[e] = load_vec<1>(address(e));
    return Unit::round(join(values));
  }

  u32 taps_[bands][lines];  // the offsets of this lane's rows
  typename Unit::FragmentC sums_[bands][across] = {};
};

template <class Problem>
CK_DEVICE void patch_weight_gradient(const Problem& problem) {
  using Product = TapProduct<Problem>;
  constexpr int threads = Problem::threads;
  struct Memory {
    typename Product::Image image;
    typename Product::Cotangent cotangent;
  };
  static_assert(sizeof(Memory) == Problem::shared_bytes, "The plan has miscounted.");
  Memory& memory = shared<Memory>();

  const Slice<Problem> slice(problem);
  memory.image.template clear_zeros<threads>();
  memory.cotangent.template clear_zeros<threads>();
  Product product;
  CK_NO_UNROLL
  for (u32 index = slice.part; index < problem.tiles; index += problem.parts) {
    const Tile tile = Tile::at<Problem>(index);
    memory.cotangent.template fill<threads>(problem.b(slice.batch), tile.out, slice.column);
    memory.image.template fill<threads>(problem.a(slice.batch), tile.in, slice.channel());
    await_patches();
    product.add(memory.image, memory.cotangent, tile.out);
    sync_block();
  }
  product.write(Epilogue<Problem>(problem, slice.batch, slice.part), slice.column);
}

}  // namespace ck::conv
