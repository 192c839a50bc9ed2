// A strided row-major matrix in global memory, read and written in runs along its rows.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/runs.h"

namespace ck {

namespace detail {

template <class T>
struct Mutable {
  using Type = T;
};
template <class T>
struct Mutable<const T> {
  using Type = T;
};

}  // namespace detail

// Every row divides into aligned runs of `known_alignment` elements; 0 leaves that to be found out
// at run time. Unless `varies_by_row`, all rows are row 0, and likewise for columns.
template <class T, int known_alignment, bool varies_by_row, bool varies_by_column>
struct Matrix {
  using Element = typename detail::Mutable<T>::Type;
  static constexpr int alignment = max(known_alignment, 1);
  static constexpr bool per_row = varies_by_row;
  static constexpr bool per_column = varies_by_column;

  T* data;
  i64 offset;  // in elements, so that a 4-bit matrix may start inside a byte
  i64 row_stride;

  CK_DEVICE i64 index(i64 row, i64 column) const {
    return offset + (per_row ? row * row_stride : 0) + (per_column ? column : 0);
  }

  CK_DEVICE T* address(i64 index) const {
    return data + (bits_of<Element> == 4 ? index >> 1 : index);
  }

  // The matrix whose first element is this one's at `index`. Its offset is 0 wherever that hides
  // nothing about its alignment, so that a small index is all that a thread adds to the pointer.
  CK_DEVICE Matrix moved(i64 index) const {
    constexpr int kept = known_alignment == 0 ? 31 : bits_of<Element> * alignment < 8 ? 1 : 0;
    return {address(index & ~i64{kept}), index & kept, row_stride};
  }

  // The N values from `index` on, whose column is a multiple of N. Only the first `count` exist,
  // and the others read as zero. A constant `count` of N or more costs nothing.
  template <int N>
  CK_DEVICE Run<Element, N> read(i64 index, int count = N) const {
    if constexpr (!per_column && bits_of<Element> == 4) {
      static_assert(N == 1);
      return read_pieces<1, 1>(index, count);
    } else if constexpr (!per_column) {
      const Element value = count > 0 ? load(address(index)) : Element{};
      Vec<Element, N> run;
      CK_UNROLL
      for (int i = 0; i < N; ++i) run[i] = value;
      return run;
    } else {
      if (is_found_aligned<N>() && count >= N) return read_pieces<N, N>(index, N);
      return read_pieces<N, min(N, alignment)>(index, count);
    }
  }

  template <int N>
  CK_DEVICE void write(i64 index, const Vec<Element, N>& run, int count = N) const {
    if (is_found_aligned<N>() && count >= N) return store_vec(address(index), run);
    constexpr int piece = min(N, alignment);
    const auto pieces = split<N / piece>(run);
    CK_UNROLL
    for (int i = 0; i < N / piece; ++i) {
      if (i * piece < count) store_vec(address(index + i * piece), pieces[i]);
    }
  }

 private:
  template <int N>
  CK_DEVICE bool is_found_aligned() const {
    return known_alignment == 0 && (offset | row_stride) % N == 0;
  }

  template <int N, int piece>
  CK_DEVICE Run<Element, N> read_pieces(i64 index, int count) const {
    if constexpr (bits_of<Element> * piece < 8) {
      Run<Element, N> run = {};
      CK_UNROLL
      for (int i = 0; i < N; ++i) {
        const int pair = i < count ? load(address(index + i)).bits : 0;
        run[i / 2].bits |= (pair >> ((index + i) % 2 * 4) & 15) << (i % 2 * 4);
      }
      return run;
    } else {
      using Piece = Run<Element, piece>;
      Vec<Piece, N / piece> pieces;
      CK_UNROLL
      for (int i = 0; i < N / piece; ++i) {
        const T* source = address(index + i * piece);
        pieces[i] = i * piece < count ? load_vec<sizeof(Piece) / sizeof(T)>(source) : Piece{};
      }
      return join(pieces);
    }
  }
};

// The layer of a stack that the integer at `index` names, clamped as `dynamic_slice` clamps.
template <class Integer>
CK_DEVICE i64 layer_at(const Integer* index, i64 layers) {
  const Integer layer = load(index);
  return layer > 0 ? i64(min(u64(layer), u64(layers - 1))) : 0;
}

// How many of a run's N positions, from `first` on, lie before `end`. None if negative.
template <int N>
CK_DEVICE int count_before(i64 first, i64 end) {
  return static_cast<int>(max(min(end - first, i64{N}), i64{0}));
}

}  // namespace ck
