// How a generated `Problem` describes its buffers and reductions, and how a vector of them moves.

#pragma once

#include "arch/device.h"
#include "kernels/list.h"

namespace ck::rows {

using ck::List;

// Where a thread is. The problem turns this into each buffer's address.
struct Site {
  i64 group;
  i64 row;
  i64 base;    // the column, less `shift`
  int shift;   // of this slot from the thread's first: a constant, which addresses can fold
  int offset;  // `base`, counted from the start of this block's segment
  int chunk;
  int segment;
  int index;  // along a table's gathered axis, before it is clamped

  CK_DEVICE i64 column() const { return base + shift; }
  CK_DEVICE Site operator+(int columns) const {
    return {group, row, base + columns, shift, offset + columns, chunk, segment, index};
  }
  CK_DEVICE Site with_index(int gathered) const {
    return {group, row, base, shift, offset, chunk, segment, gathered};
  }
};

// How the neighbouring columns of one vector lie in a buffer.
enum class Access {
  contiguous,
  picked,  // from one aligned vector, in the order that the input's `Picks` gives
  scattered,
  same_element,
  uniform,  // all of a block's columns are one element
};

// When an input is loaded. To interleaved.h, "row" here means place.
enum class Load {
  per_row,
  streamed,   // likewise, but asked for ahead, and past the nearest cache
  stashed,    // in interleaved.h: kept on chip as a streamed one is, but too ragged to copy there
  held,       // once: it is the same for every row
  fetched,    // the same for every row, but registers are short: at each use, from the cache
  looked_up,  // by `Problem::compute`, once it knows the index
};

// Which of `width` elements each column of a vector takes. With no `picks`, its own.
template <int width_ = 0, int... picks>
struct Picks {
  static constexpr int width = width_;

  static CK_DEVICE int of(int i) {
    constexpr int table[] = {picks..., 0};
    return width ? table[i] : i;
  }
};

// `stages` has a bit for each stage that reads it.
template <class T, Access access_, Load load_, unsigned stages, class Picks_ = Picks<>>
struct Input {
  using Type = T;
  using Picks = Picks_;
  static constexpr Access access = access_;
  static constexpr Load load = load_;
  static constexpr bool is_read_in(int stage) { return stages >> stage & 1; }
  static constexpr bool is_read_before(int stage) { return stages % (1u << stage); }
};

// A `Value` that `stage` computes, cast to the buffer's type as it is stored. With a `Reducer`, it
// is first reduced down each column, over the rows that a block visits.
template <class Value_, Access access_, int stage_, bool saturates_, class Reducer_ = void>
struct Output {
  using Value = Value_;
  using Reducer = Reducer_;
  static constexpr Access access = access_;
  static constexpr int stage = stage_;
  static constexpr bool saturates = saturates_;
  static constexpr bool accumulates = !is_same<Reducer, void>;
};

// A reduction across the columns of a row, or across each `block` of them, that ends `stage`.
template <class Reducer_, int stage_, int block_ = 0>
struct Reduction {
  using Reducer = Reducer_;
  static constexpr int stage = stage_;
  static constexpr int block = block_;
};

// With both values computed, this takes no branch, and what they share can leave a loop.
template <class T>
CK_DEVICE T either(bool is_first, T first, T second) {
  return is_first ? first : second;
}

// A site outside an input's index maps has no element there, and reads as zero.
template <class In, class Problem, class K>
CK_DEVICE typename In::Type read_element(const Problem& problem, K k, const Site& site) {
  return problem.has(k, site) ? load(problem.input(k, site)) : typename In::Type{};
}

// Column i of the vector is element `In::Picks::of(i)` of the result. Picking at once would wait
// for this load before the next had started.
template <int N, class In, class Problem, class K>
CK_DEVICE Vec<typename In::Type, N> read(const Problem& problem, K k, const Site& site) {
  using T = typename In::Type;
  if constexpr (In::access == Access::contiguous) {
    // A vector of more than 16 bytes takes two loads, and the cache serves the second.
    constexpr bool once = In::load == Load::streamed && N * sizeof(T) <= 16;
    if (!problem.has(k, site)) return {};
    return once ? load_vec_once<N>(problem.input(k, site)) : load_vec<N>(problem.input(k, site));
  } else if constexpr (In::access == Access::picked) {
    constexpr int width = In::Picks::width;
    struct {
      Vec<T, width> at[N / width];
    } parts = {};
    if (problem.has(k, site)) {
      parts.at[0] = load_vec<width>(problem.input(k, site) - In::Picks::of(0));
    }
    return bit_cast<Vec<T, N>>(parts);
  } else {
    Vec<T, N> values{};
    CK_UNROLL
    for (int i = 0; i < (In::access == Access::scattered ? N : 1); ++i) {
      values[i] = read_element<In>(problem, k, site + i);
    }
    return values;
  }
}

template <class T, int N>
CK_DEVICE void store_elements(T* address, const Vec<Unpacked<T>, N>& values) {
  if constexpr (is_same<T, i4>) {
    Vec<u8, N / 2> pairs{};
    CK_UNROLL
    for (int i = 0; i < N / 2; ++i) pairs[i] = (values[2 * i] & 15) | values[2 * i + 1] << 4;
    store_vec(reinterpret_cast<u8*>(address), pairs);
  } else {
    store_vec(address, values);
  }
}

template <class Out, class T, class Values>
CK_DEVICE auto cast_for(const T*, const Values& values) {
  if constexpr (Out::saturates) {
    return saturate<T>(values);
  } else {
    return convert<T>(values);
  }
}

// Several sites share an element of a buffer that is smaller than the space; its owner stores it.
template <class Out, class Problem, class K, int N>
CK_DEVICE void write(const Problem& problem, K k, const Site& site,
                     const Vec<typename Out::Value, N>& values) {
  if constexpr (Out::access == Access::contiguous) {
    auto* address = problem.output(k, site);
    if (problem.owns(k, site)) store_elements(address, cast_for<Out>(address, values));
  } else {
    CK_UNROLL
    for (int i = 0; i < (Out::access == Access::scattered ? N : 1); ++i) {
      auto* address = problem.output(k, site + i);
      if (problem.owns(k, site + i)) store(address, cast_for<Out>(address, values[i]));
    }
  }
}

}  // namespace ck::rows
