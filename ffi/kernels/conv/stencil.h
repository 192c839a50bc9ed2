// Which inputs an output of a convolution reads along one axis, and by which taps. It is the same
// description for the forward pass and for the image gradient, whose input is the forward's output.
//
// A dilated convolution is several dense ones, its *phases*, each on a lattice of the pixels. In a
// phase, input `i` reaches output `o` by tap `i * up - o * down + shift`, if there is such a tap.
// The forward's stride is `down`. The gradient's is `up`, and it takes the taps in reverse.
//
// `_plan/conv/stencil.py` generates these as constants, so all of this arithmetic folds.

#pragma once

#include "kernels/indexing.h"

namespace ck::conv {

// The pixels that a phase counts along one axis of an array. Some may lie outside it.
struct Lattice {
  int size, first, phase_pitch, pitch;

  CK_DEVICE constexpr int pixel(int phase, int i) const {
    return first + phase * phase_pitch + i * pitch;
  }
};

// The pixels of one tile, from `first` on, which lies between `lowest` and `highest` in any tile.
struct Span {
  int size, pitch, first, lowest, highest;

  // The bounds are constants, so only a pixel that is outside in some tile costs a test.
  CK_DEVICE bool contains(int i) const {
    const int step = i * pitch;
    return (lowest + step >= 0 || first >= -step) && (highest + step < size || first < size - step);
  }

  // The same for an `i` that is no constant.
  CK_DEVICE bool contains_any(int i) const { return u32(first + i * pitch) < u32(size); }
};

struct Stencil {
  Lattice in, out;
  int taps, up, down, shift, phases;
  bool is_reversed;
  int tile, tiles;  // the outputs of a tile, a multiple of `up`, and the tiles of a phase

  CK_DEVICE constexpr bool connects(int i, int o) const {
    return is_within(i * up - o * down + shift, taps);
  }

  // As the kernel is stored.
  CK_DEVICE constexpr int tap(int i, int o) const {
    const int forward = i * up - o * down + shift;
    return is_reversed ? taps - 1 - forward : forward;
  }

  // How many inputs the first `outputs` read, and by how many they move those of the next.
  CK_DEVICE constexpr int reach(int outputs) const {
    return max((outputs - 1) * down + taps - 1 - shift, 0) / up + 1;
  }
  CK_DEVICE constexpr int window() const { return reach(up); }
  CK_DEVICE constexpr int advance(int outputs) const { return outputs / up * down; }

  // A task is one tile of one phase.
  CK_DEVICE constexpr int tasks() const { return tiles * phases; }
  CK_DEVICE Span inputs(int task) const { return span(in, advance(tile), task); }
  CK_DEVICE Span outputs(int task) const { return span(out, tile, task); }

 private:
  CK_DEVICE Span span(Lattice lattice, int length, u32 task) const {
    return {lattice.size, lattice.pitch, lattice.pixel(task % phases, task / phases * length),
            lattice.first, lattice.pixel(phases - 1, (tiles - 1) * length)};
  }
};

// The pixels of one tile in a batch of images, which is stored as a matrix with a row for each.
struct Box {
  i64 image;
  Span z, y, x;

  CK_DEVICE bool contains(int k, int j, int i) const {
    return z.contains_any(k) && y.contains_any(j) && x.contains_any(i);
  }

  // The first pixel's row is apart, so that a constant pixel is a constant distance from it.
  CK_DEVICE i64 row(int k, int j, int i) const {
    const i64 first = ((image * z.size + z.first) * y.size + y.first) * x.size + x.first;
    return first + ((i64{k} * z.pitch * y.size + i64{j} * y.pitch) * x.size + i * x.pitch);
  }
};

// The tiles of all images are numbered with the width fastest.
struct Tile {
  Box in, out;

  template <class Problem>
  static CK_DEVICE Tile at(u32 index) {
    constexpr Stencil depth = Problem::depth(), height = Problem::height();
    constexpr Stencil width = Problem::width();
    const int x = take_digit<u32>(index, width.tasks()), y = take_digit<u32>(index, height.tasks());
    const int z = take_digit<u32>(index, depth.tasks());
    return {{index, depth.inputs(z), height.inputs(y), width.inputs(x)},
            {index, depth.outputs(z), height.outputs(y), width.outputs(x)}};
  }
};

}  // namespace ck::conv
