// A convolution whose groups have few channels, or its image gradient. A block keeps its weights in
// shared memory, and brings in one patch of the image after another.
//
// `_plan/conv/patch.py` generates `Problem`.

#pragma once

#include "kernels/conv/patch/product.h"
#include "kernels/conv/pixel_store.h"

namespace ck::conv {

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

  // The loop stays rolled, so that a long epilogue is compiled and fetched once.
  CK_DEVICE void finish(const Product& product, Slab<Problem>& slab, const Box& out,
                        u32 first_window) {
    constexpr u32 classes = Taps<Problem>::classes;
    CK_NO_UNROLL
    for (u32 pass = 0; pass < Problem::bands * classes; ++pass) {
      sync_wave();
      static_for<Problem::bands * classes>([&](auto i) {
        if (pass == i) product.template fill<i.value / classes, i.value % classes>(slab);
      });
      sync_wave();
      finish_band(slab, out, first_window + pass / classes * rows,
                  Taps<Problem>::origin(pass % classes));
    }
  }

  CK_DEVICE void finish_reductions(i64 wave) const {
    if (row() < rows_at_once) store_.finish_reductions(wave * rows_at_once + row());
  }

 private:
  static CK_DEVICE int row() { return lane_index() / lanes_per_row; }
  static CK_DEVICE int column() { return lane_index() % lanes_per_row * run; }

  CK_DEVICE void finish_band(Slab<Problem>& slab, const Box& out, u32 first_window, Point origin) {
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
        store_.finish(pixels[i], slab.read(top + i * rows_at_once, column()), operands[i]);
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
    Slab<Problem> slabs[waves];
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
      const Product product(memory.image, memory.taps, window);
      store.finish(product, memory.slabs[wave], tile.out, window);
    }
    sync_block();
  }
  store.finish_reductions(i64{slice.part} * waves + wave);
}

}  // namespace ck::conv
