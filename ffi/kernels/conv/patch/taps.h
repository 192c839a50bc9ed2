// The K axis of a convolution on a patch: for each k, where in a window its pixel lies, and a
// weight for each column. A block lays these out once, for all of its tiles.
//
// In a strided image gradient a window gives several outputs, one of each *class*, and each class
// has its own weights for only some of the window's pixels. There a step of K keeps to one pixel,
// so that a class can skip it.

#pragma once

#include "kernels/conv/patch/patch.h"

namespace ck::conv {

template <class Problem>
class alignas(16) Taps {
  using Unit = typename Problem::Unit;
  using T = typename Unit::B;
  using Layout = typename Problem::Image;
  using Image = Patch<T, Layout>;
  static constexpr u32 height = Problem::height().window(), width = Problem::width().window();
  static constexpr u32 length = Problem::depth().window() * height * width * Layout::padded;
  static constexpr u32 columns = Slice<Problem>::columns, pitch = Problem::weight_pitch;
  // The columns whose weights a thread loads together.
  static constexpr u32 run = Problem::transpose_b && columns < 8 ? columns : Problem::store_run;
  using Run = Vec<T, run>;

 public:
  static constexpr int classes = Problem::depth().up * Problem::height().up * Problem::width().up;
  static constexpr int steps = ceil_div(length, Unit::depth), whole_steps = length / Unit::depth;
  static_assert(classes == 1 || Layout::padded % Unit::depth == 0);

  // A lane's values of k are `pieces` runs of one pixel's channels. The groups of lanes take those
  // runs in turns, as `ldmatrix` deals them.
  static constexpr int piece = Problem::piece, pieces = Unit::k_per_lane / piece;

  // Where the output of a class lies among those of its window.
  static CK_DEVICE Point origin(u32 which) {
    return Point::at(which, Problem::height().up, Problem::width().up);
  }

  static CK_DEVICE bool takes(u32 which, u32 step) {
    constexpr u32 per_pixel = max(Layout::padded / Unit::depth, 1);
    return classes == 1 || connects(Point::at(step / per_pixel, height, width), origin(which));
  }

  CK_DEVICE void fill(const typename Problem::B& kernel, u32 first_column) {
    constexpr u32 depth = steps * Unit::depth;
    CK_NO_UNROLL
    for (u32 i = thread_index(); i < classes * depth * (columns / run); i += Problem::threads) {
      u32 rest = i;
      const u32 place = take_digit(rest, depth), which = take_digit<u32>(rest, classes);
      const u32 k = dealt_to(place), in = k % Layout::padded, column = rest * run;
      const bool exists = k < length && in < Layout::channels && connects(pixel(k), origin(which));
      const Run weights = Unit::round(
          read(kernel, tap(pixel(k), origin(which)), in, first_column + column, exists));
      CK_UNROLL
      for (u32 j = 0; j < run; ++j) {
        store(weights_ + (column + j) * pitch + which * depth + place, weights[j]);
      }
      if (i < depth && place % piece == 0) {
        store(offsets_ + place / piece, k < length ? Image::offset(pixel(k), in) : Image::nowhere);
      }
    }
  }

  // These give the calling lane's part of a step.
  CK_DEVICE Vec<u32, pieces> offsets(u32 step) const {
    return load_vec<pieces>(offsets_ + own_place() / piece + step * (Unit::depth / piece));
  }
  CK_DEVICE typename Unit::FragmentB weights(u32 own_column, u32 first_column, u32 which,
                                             u32 step) const {
    const T* own = weights_ + own_column * pitch + own_place();
    return load_vec<Unit::k_per_lane>(own + first_column * pitch +
                                      (which * steps + step) * Unit::depth);
  }

  // For `ldmatrix`, in which each half of the lanes names the rows of one half of the step.
  CK_DEVICE Vec<u32, pieces> chunk_offsets(u32 step) const {
    return {{load(offsets_ + lane_index() / 16 + step * (Unit::depth / piece))}};
  }

 private:
  static CK_DEVICE u32 own_place() { return Unit::k_group(lane_index()) * Unit::k_per_lane; }

  // The k that is stored at `place`.
  static CK_DEVICE u32 dealt_to(u32 place) {
    const u32 within = place % Unit::depth, group = within / Unit::k_per_lane;
    const u32 turn = within % Unit::k_per_lane / piece;
    return place - within + (turn * Unit::k_groups + group) * piece + place % piece;
  }

  static CK_DEVICE Point pixel(u32 k) { return Point::at(k / Layout::padded, height, width); }

  // Whether a window's pixel reaches one of its outputs, and by which tap.
  static CK_DEVICE bool connects(Point in, Point out) {
    constexpr Stencil z = Problem::depth(), y = Problem::height(), x = Problem::width();
    return z.connects(in.z, out.z) && y.connects(in.y, out.y) && x.connects(in.x, out.x);
  }
  static CK_DEVICE int tap(Point in, Point out) {
    constexpr Stencil z = Problem::depth(), y = Problem::height(), x = Problem::width();
    return (z.tap(in.z, out.z) * y.taps + y.tap(in.y, out.y)) * x.taps + x.tap(in.x, out.x);
  }

  // The weights from channel `in` of a group to the columns from `first` on. The image gradient
  // reads each group's transposed.
  static CK_DEVICE Run read(const typename Problem::B& kernel, i64 tap, u32 in, u32 first,
                            bool exists) {
    if constexpr (!Problem::transpose_b) {
      return kernel.template read<run>(kernel.index(tap * Layout::channels + in, first),
                                       exists ? run : 0);
    } else {
      constexpr u32 per_group = Problem::group_columns;
      Vec<Vec<T, 1>, run> weights;
      CK_UNROLL
      for (u32 j = 0; j < run; ++j) {
        const u32 group = (first + j) / per_group, out = (first + j) % per_group;
        const i64 index = kernel.index(tap * per_group + out, group * Layout::channels + in);
        weights[j] = kernel.template read<1>(index, exists);
      }
      return join(weights);
    }
  }

  alignas(16) T weights_[columns * pitch];
  alignas(16) u32 offsets_[steps * Unit::depth / piece];
};

}  // namespace ck::conv
