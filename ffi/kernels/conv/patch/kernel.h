// A convolution whose groups have few channels, or its image gradient. A block keeps its weights in
// shared memory, and brings in one patch of the image after another. Each group is a product of its
// own on the matrix units, whose K runs over taps and channels together.
//
// `_plan/conv/patch.py` generates `Problem`.

#pragma once

#include "kernels/conv/patch/taps.h"
#include "kernels/conv/pixel_store.h"

namespace ck::conv {

// One wave's product: `bands` of a unit's rows, which are windows, by all the block's columns.
template <class Problem>
class PatchProduct {
  using Unit = typename Problem::Unit;
  using T = typename Unit::A;
  using K = Taps<Problem>;
  static constexpr int groups = Problem::block_groups, columns = Problem::block_columns;
  static constexpr int across = ceil_div(columns, Unit::columns), bands = Problem::bands;

 public:
  using Image = Patch<T, typename Problem::Image>;
  using Slab = typename Problem::Accumulator[Unit::rows][Problem::slab_stride];

  // A tile's windows. Each gives one output of each class.
  static constexpr u32 height = Problem::height().tile / Problem::height().up;
  static constexpr u32 width = Problem::width().tile / Problem::width().up;
  static constexpr u32 windows = Problem::depth().tile / Problem::depth().up * height * width;

  CK_DEVICE PatchProduct(Image& image, const K& taps, u32 first_window, u32 which) {
    u32 own[bands][Unit::a_lines];
    CK_UNROLL
    for (int i = 0; i < bands * Unit::a_lines; ++i) {
      const int band = i / Unit::a_lines, line = i % Unit::a_lines;
      const u32 window = first_window + band * Unit::rows + Unit::a_row(lane_index(), line);
      const Point p = Point::at(min(window, windows - 1), height, width);
      own[band][line] = Image::offset(
          {p.z * Problem::depth().down, p.y * Problem::height().down, p.x * Problem::width().down});
    }
    for (int step = 0; step < K::steps(which); ++step) {
      const u32 k = K::first_k(which) + step * Unit::depth;
      const auto offsets = taps.offsets(k);
      CK_UNROLL
      for (int group = 0; group < groups; ++group) {
        typename Unit::FragmentA a[bands];
        CK_UNROLL
        for (int i = 0; i < bands; ++i) a[i] = gather(image, own[i], offsets, group);
        CK_UNROLL
        for (int j = 0; j < across; ++j) {
          const int column = min(j * Unit::columns + Unit::b_column(lane_index()), columns - 1);
          const auto b = taps.weights(group * columns + column, k);
          CK_UNROLL
          for (int i = 0; i < bands; ++i) Unit::multiply(a[i], b, sums_[i][group][j]);
        }
      }
    }
  }

  // Writes one band's sums, without the columns that only fill a unit.
  template <int band>
  CK_DEVICE void fill(Slab& slab) const {
    constexpr int run = min(Unit::output_run, columns & -columns);
    CK_UNROLL
    for (int tile = 0; tile < groups * across; ++tile) {
      const int group = tile / across, j = tile % across;
      const auto runs = split<Unit::outputs / run>(sums_[band][group][j]);
      CK_UNROLL
      for (int e = 0; e < Unit::outputs; e += run) {
        const int column = j * Unit::columns + Unit::c_column(lane_index(), e);
        if (column >= columns) continue;
        store_vec(&slab[Unit::c_row(lane_index(), e)][group * columns + column], runs[e / run]);
      }
    }
  }

 private:
  static CK_DEVICE auto gather(Image& image, const u32 (&windows)[Unit::a_lines],
                               const Vec<u32, K::pieces>& offsets, int group) {
    typename Unit::FragmentA fragment;
    CK_UNROLL
    for (int line = 0; line < Unit::a_lines; ++line) {
      Vec<Vec<T, K::piece>, K::pieces> pieces;
      CK_UNROLL
      for (int i = 0; i < K::pieces; ++i) {
        const T* first = image.at(windows[line], offsets[i]);
        pieces[i] = load_vec<K::piece>(first + group * Problem::Image::padded);
      }
      fragment[line] = Unit::round(join(pieces));
    }
    return fragment;
  }

  typename Unit::FragmentC sums_[bands][groups][across] = {};
};

// Takes a wave's sums through its slab to lanes that each store a run of one pixel's columns.
template <class Problem>
class PatchStore {
  using Product = PatchProduct<Problem>;
  static constexpr int run = Problem::store_run, rows = Problem::Unit::rows;
  static constexpr u32 lanes_per_row = Slice<Problem>::columns / run;
  static constexpr int rows_at_once = min(wave_size / lanes_per_row, u32{rows});
  using Store = PixelStore<Problem, run>;

 public:
  CK_DEVICE PatchStore(const Problem& problem, const Slice<Problem>& slice)
      : store_(problem, slice.batch, slice.column + column(), run) {}

  // The band loop stays rolled, so that a long epilogue is compiled and fetched once.
  CK_DEVICE void finish(const Product& product, typename Product::Slab& slab, const Box& out,
                        u32 first_window, Point origin) {
    CK_NO_UNROLL
    for (int band = 0; band < Problem::bands; ++band) {
      sync_wave();
      static_for<Problem::bands>([&](auto known) {
        if (band == known) product.template fill<known.value>(slab);
      });
      sync_wave();
      finish_band(slab, out, first_window + band * rows, origin);
    }
  }

  CK_DEVICE void finish_reductions(i64 wave) const {
    if (row() < rows_at_once) store_.finish_reductions(wave * rows_at_once + row());
  }

 private:
  static CK_DEVICE int row() { return lane_index() / lanes_per_row; }
  static CK_DEVICE int column() { return lane_index() % lanes_per_row * run; }

  CK_DEVICE void finish_band(typename Product::Slab& slab, const Box& out, u32 first_window,
                             Point origin) {
    constexpr int turns = ceil_div(rows, rows_at_once), together = min(turns, 4);
    CK_NO_UNROLL
    for (int top = row(); top < turns * rows_at_once; top += together * rows_at_once) {
      typename Store::Inputs operands[together];
      i64 pixels[together];
      bool exists[together];
      CK_UNROLL
      for (int i = 0; i < together; ++i) {
        const int own = top + i * rows_at_once;
        const Point w = Point::at(first_window + own, Product::height, Product::width);
        const int z = origin.z + w.z * Problem::depth().up,
                  y = origin.y + w.y * Problem::height().up;
        const int x = origin.x + w.x * Problem::width().up;
        pixels[i] = out.row(z, y, x);
        exists[i] = row() < rows_at_once && own < rows && first_window + own < Product::windows &&
                    out.contains(z, y, x);
        operands[i] = store_.read(pixels[i], exists[i]);
      }
      CK_UNROLL
      for (int i = 0; i < together; ++i) {
        if (!exists[i]) continue;
        store_.finish(pixels[i], load_vec<run>(&slab[top + i * rows_at_once][column()]),
                      operands[i]);
      }
    }
  }

  Store store_;
};

template <class Problem>
CK_DEVICE void patch_convolution(const Problem& problem) {
  using Product = PatchProduct<Problem>;
  constexpr int waves = Problem::threads / wave_size, share = Problem::bands * Problem::Unit::rows;
  struct Memory {
    typename Product::Image image;
    Taps<Problem> taps;
    alignas(16) typename Product::Slab slabs[waves];
  };
  static_assert(sizeof(Memory) == Problem::shared_bytes, "The plan has miscounted.");
  Memory& memory = shared<Memory>();

  const Slice<Problem> slice(problem);
  const u32 wave = thread_index() / u32{wave_size};
  memory.image.template clear_zeros<Problem::threads>();
  memory.taps.fill(problem.b(slice.batch), slice.column);
  PatchStore<Problem> store(problem, slice);

  CK_NO_UNROLL
  for (u32 index = slice.part; index < problem.tiles; index += problem.parts) {
    const Tile tile = Tile::at<Problem>(index);
    memory.image.template fill<Problem::threads>(problem.a(slice.batch), tile.in, slice.channel());
    await_patches();
    CK_NO_UNROLL
    for (u32 window = wave * share; window < Product::windows; window += waves * share) {
      CK_NO_UNROLL
      for (int which = 0; which < Taps<Problem>::classes; ++which) {
        const Product product(memory.image, memory.taps, window, which);
        store.finish(product, memory.slabs[wave], tile.out, window, Taps<Problem>::origin(which));
      }
    }
    sync_block();
  }
  store.finish_reductions(i64{slice.part} * waves + wave);
}

}  // namespace ck::conv
