// The index maps of a convolution's factors, for the loaders of the portable GEMM. They offer what
// `StridedMap` offers those. Their origin stays at the start of the array, so a position must reach
// all of it.

#pragma once

#include "kernels/gemm/index_map.h"
#include "kernels/gemm/windows.h"

namespace ck {

// A *layout* says what a row and a column of the implicit matrix each add to the place of an
// element, and whether their sum exists. This one takes windows from images of (pixels, channels).
template <class AnyWindows, class Offset>
struct ImageLayout {
  using Int = typename AnyWindows::Int;
  static constexpr int rank = AnyWindows::rank;

  struct Share {
    Offset offset;
    Int at[rank];
  };

  AnyWindows windows;
  Offset pixel_stride;

  CK_DEVICE Share of_row(Int row) const {
    const auto corner = windows.corner(row);
    return share(corner.image, corner.at, 0);
  }

  CK_DEVICE Share of_column(int column) const {
    const auto tap = windows.tap(column);
    return share(0, tap.at, tap.channel);
  }

  CK_DEVICE bool exists(const Share& first, const Share& second) const {
    bool is_inside = true;
    CK_UNROLL
    for (int i = 0; i < rank; ++i) {
      using Distance = Unsigned<sizeof(Int)>;  // one comparison tests both ends
      is_inside &= Distance(first.at[i] + second.at[i]) < Distance(windows.axes[i].size.value);
    }
    return is_inside;
  }

 private:
  CK_DEVICE Share share(Offset pixel, const Int (&at)[rank], int channel) const {
    Share share;
    CK_UNROLL
    for (int i = 0; i < rank; ++i) {
      share.at[i] = at[i];
      pixel = pixel * Offset(windows.axes[i].size.value) + Offset(at[i]);
    }
    share.offset = pixel * pixel_stride + channel;
    return share;
  }
};

// The image gradient's B. The kernel is stored (taps * channels, features), a row here is a
// channel, and the columns are the features of the taps that a phase has.
template <class AnyWindows, class Offset>
struct KernelLayout {
  using Int = int;

  struct Share {
    Offset offset;
  };

  AnyWindows windows;
  Offset row_stride, tap_stride;

  CK_DEVICE Share of_row(int row) const { return {row * row_stride}; }

  CK_DEVICE Share of_column(int column) const {
    const auto tap = windows.tap(column);
    return {tap.number * tap_stride + tap.channel};
  }

  CK_DEVICE bool exists(const Share&, const Share&) const { return true; }
};

// Its lines are the layout's rows if it is `k_major`, and otherwise the columns. If every tile of K
// lies `within_taps`, a whole wave finds the same tap, in scalar registers.
template <class AnyMatrix, class Layout, bool is_k_major, bool within_taps>
class WindowMap {
  using Stored = StridedMap<AnyMatrix, true>;
  using Share = typename Layout::Share;
  using Int = typename Layout::Int;

 public:
  using Element = typename Stored::Element;
  static constexpr bool k_major = is_k_major, gathers_k = false;
  static constexpr int alignment = Stored::alignment;  // which divides the channels of a tap

  template <int N, class Offset>
  static constexpr bool uses_buffer_loads = Stored::template uses_buffer_loads<N, Offset>;

  struct Place {
    Share of_line;
    int line, k;
  };
  template <class Offset>
  using Position = Place;

  CK_DEVICE WindowMap(const Stored& stored, const Layout& layout, Int line = 0, Int k = 0)
      : stored_(stored), layout_(layout), line_(line), k_(k) {}

  CK_DEVICE WindowMap moved(i64 line, i64 k) const {
    return {stored_, layout_, Int(line_ + line), Int(k_ + k)};
  }

  CK_DEVICE WindowMap uniform() const { return {stored_.uniform(), layout_, line_, k_}; }
  CK_DEVICE void pin_origin() { stored_.pin_origin(); }

  template <class Offset>
  CK_DEVICE Place position(int line, int k) const {
    Share share = k_major ? layout_.of_row(line_ + line) : layout_.of_column(line_ + line);
    if constexpr (within_taps) share.offset += k;
    opaque(share.offset);  // or the compiler may multiply again at every step
    return {share, line, k};
  }

  // A run that may cross from one tap to the next is read in pieces that cannot.
  template <int N>
  CK_DEVICE Run<Element, N> read_at(const Place& place, int count, bool is_void) const {
    constexpr int piece = min(N, alignment);
    Vec<Run<Element, piece>, N / piece> pieces;
    CK_UNROLL
    for (int i = 0; i < N / piece; ++i) {
      const auto [offset, exists] = locate(place, i * piece);
      const int wanted = exists && i * piece < count ? piece : 0;
      pieces[i] = stored_.template read_at<piece>(offset, wanted, is_void);
    }
    return join(pieces);
  }

  CK_DEVICE void copy_at(const Place& place, bool is_wanted, void* to) const {
    const auto [offset, exists] = locate(place, 0);
    stored_.copy_at(offset, is_wanted && exists, to);
  }

  template <bool is_first>
  CK_DEVICE void load_direct_at(const Place& place, bool is_wanted, bool is_void, u8* to) const {
    const auto [offset, exists] = locate(place, 0);
    stored_.template load_direct_at<is_first>(offset, is_wanted && exists, is_void, to);
  }

 private:
  struct Found {
    decltype(Share::offset) offset;
    bool exists;
  };

  // The element that lies `skip` columns after `place`.
  CK_DEVICE Found locate(const Place& place, int skip) const {
    Share own = place.of_line, moving;
    if constexpr (!k_major) {
      if (skip > 0) own = layout_.of_column(line_ + place.line + skip);
      moving = layout_.of_row(k_ + place.k);
    } else if constexpr (within_taps) {
      own.offset += skip;
      moving = layout_.of_column(k_);
    } else {
      moving = layout_.of_column(k_ + place.k + skip);
    }
    return {own.offset + moving.offset, layout_.exists(own, moving)};
  }

  Stored stored_;
  Layout layout_;
  Int line_, k_;  // of the origin
};

// The maps of a pass of a convolution.
template <class Problem>
struct WindowedFactors : Factors<Problem> {
  using Offset = typename Problem::TileOffset;
  using AnyWindows = typename Problem::AnyWindows;
  static constexpr bool within_taps = sums_taps<Problem> && Problem::tiles_within_taps;
  static constexpr bool b_has_taps = Problem::pass == Pass::image_gradient;

  using A = WindowMap<typename Problem::A, ImageLayout<AnyWindows, Offset>, sums_taps<Problem>,
                      within_taps>;
  using B = Conditional<
      b_has_taps,
      WindowMap<typename Problem::B, KernelLayout<AnyWindows, Offset>, true, within_taps>,
      StridedMap<typename Problem::B, false>>;

  using Factors<Problem>::problem, Factors<Problem>::batch;

  CK_DEVICE A a() const {
    const auto image = problem.a(batch);
    return {strided_map<true>(image.moved(image.offset)),
            {problem.windows(batch), Offset(image.row_stride)}};
  }

  CK_DEVICE B b(int) const {
    const auto matrix = problem.b(batch);
    if constexpr (b_has_taps) {
      const Offset stride = matrix.row_stride;
      return {strided_map<true>(matrix.moved(matrix.offset)),
              {problem.windows(batch), stride, Offset(problem.n) * stride}};
    } else {
      return B(matrix);
    }
  }
};

template <class Problem>
using FactorsOf =
    Conditional<pass_of<Problem> == Pass::none, Factors<Problem>, WindowedFactors<Problem>>;

}  // namespace ck
