// The K axis of a convolution on a patch: for each k, a weight for each column, and where in a
// window its pixel lies. A block lays these out once, for all of its tiles.
//
// The outputs of a strided image gradient fall into *classes*, by their place within the stride.
// Each class has its own K, of just the taps that reach it.

#pragma once

#include "kernels/conv/patch/patch.h"

namespace ck::conv {

// The taps of one class along one axis.
struct ClassTaps {
  Stencil axis;
  int output;  // the class's first in a tile

  CK_DEVICE int first_tap() const { return (axis.shift + axis.up - output) % u32(axis.up); }
  CK_DEVICE u32 count() const { return u32(axis.taps - first_tap() + axis.up - 1) / axis.up; }
  CK_DEVICE u32 input(u32 j) const { return u32(output + first_tap() - axis.shift) / axis.up + j; }
  CK_DEVICE int tap(u32 j) const { return axis.tap(input(j), output); }
};

template <class Problem>
class alignas(16) Taps {
  using Unit = typename Problem::Unit;
  using T = typename Unit::B;
  using Layout = typename Problem::Image;
  using Image = Patch<T, Layout>;
  static constexpr int class_depth = Problem::class_depth, pitch = Problem::weight_pitch;

 public:
  static constexpr int classes = Problem::depth().up * Problem::height().up * Problem::width().up;

  // A lane's values of k are `pieces` runs of one tap's channels.
  static constexpr int piece =
      min(access_bytes(Layout::padded * sizeof(T)) / int{sizeof(T)}, Unit::k_per_lane);
  static constexpr int pieces = Unit::k_per_lane / piece;

  // The first output of a class.
  static CK_DEVICE Point origin(u32 which) {
    return Point::at(which, Problem::height().up, Problem::width().up);
  }

  static CK_DEVICE int steps(u32 which) {
    return ceil_div(Class(which).count() * Layout::padded, u32{Unit::depth});
  }

  CK_DEVICE void fill(const typename Problem::B& kernel, u32 first_column) {
    constexpr u32 columns = Slice<Problem>::columns, depth = classes * class_depth;
    constexpr bool is_forward = !Problem::transpose_b;
    // Neighbouring threads read neighbouring weights.
    for (u32 i = thread_index(); i < columns * depth; i += Problem::threads) {
      const u32 column = is_forward ? i % columns : i / depth,
                k = is_forward ? i / columns : i % depth;
      const Class taps(k / class_depth);
      const u32 number = k % class_depth / Layout::padded, in = k % class_depth % Layout::padded;
      const bool exists = number < taps.count();
      const Point j = exists ? taps.at(number) : Point{};

      const u32 out = first_column + column, per_group = Problem::group_columns;
      const i64 index = is_forward ? kernel.index(taps.tap(j) * Layout::channels + in, out)
                                   : kernel.index(taps.tap(j) * per_group + out % per_group,
                                                  out / per_group * Layout::channels + in);
      const auto weight = kernel.template read<1>(index, exists && in < Layout::channels);
      store_vec(weights_ + column * pitch + k, Unit::round(convert<T>(weight)));
      if (column == 0 && k % piece == 0) {
        store(offsets_ + k / piece, exists ? Image::offset(taps.input(j), in) : Image::nowhere);
      }
    }
  }

  static CK_DEVICE u32 first_k(u32 which) {
    return which * class_depth + Unit::k_group(lane_index()) * Unit::k_per_lane;
  }

  CK_DEVICE Vec<u32, pieces> offsets(u32 k) const { return load_vec<pieces>(offsets_ + k / piece); }

  CK_DEVICE typename Unit::FragmentB weights(u32 column, u32 k) const {
    return load_vec<Unit::k_per_lane>(weights_ + column * pitch + k);
  }

 private:
  struct Class {
    ClassTaps z, y, x;

    CK_DEVICE explicit Class(u32 which)
        : z{Problem::depth(), int(origin(which).z)},
          y{Problem::height(), int(origin(which).y)},
          x{Problem::width(), int(origin(which).x)} {}

    CK_DEVICE u32 count() const { return z.count() * y.count() * x.count(); }
    CK_DEVICE Point at(u32 number) const { return Point::at(number, y.count(), x.count()); }
    CK_DEVICE Point input(Point j) const { return {z.input(j.z), y.input(j.y), x.input(j.x)}; }
    CK_DEVICE int tap(Point j) const {
      return (z.tap(j.z) * y.axis.taps + y.tap(j.y)) * x.axis.taps + x.tap(j.x);
    }
  };

  alignas(16) T weights_[Slice<Problem>::columns * pitch];
  alignas(16) u32 offsets_[classes * class_depth / piece];
};

}  // namespace ck::conv
