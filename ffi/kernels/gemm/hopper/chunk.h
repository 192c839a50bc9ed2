// A chunk is what one warp finishes at a time: 16 rows of a few dozen columns. This file moves it
// between the lanes, which hold it as they hold sums, and a box that TMA reads or writes.

#pragma once

#include "arch/hopper/tma.h"
#include "arch/matrix/nvidia.h"
#include "kernels/gemm/store.h"

namespace ck::hopper {

constexpr int chunk_rows = 16;

// A lane's part of a chunk: `pairs[2j + h]` lies at `row(h)` and from `column(j)` on.
template <class T, int Columns>
struct Chunk {
  static constexpr int groups = Columns / 8;
  static constexpr int row_bytes = Columns * sizeof(T);
  static constexpr int bytes = chunk_rows * row_bytes;

  Vec<T, 2> pairs[2 * groups];

  static CK_DEVICE int row(int h) { return lane_index() / 4 + 8 * h; }
  static CK_DEVICE int column(int j) { return lane_index() % 4 * 2 + 8 * j; }

  CK_DEVICE void read(const u8* box) {
    CK_UNROLL
    for (int i = 0; i < 2 * groups; i += 4) {
      if constexpr (sizeof(T) == 2) {
        const Vec<u32, 4> words = ldmatrix<false>(shared_address(box) + matrix_row_offset(i));
        CK_UNROLL
        for (int k = 0; k < 4; ++k) pairs[i + k] = bit_cast<Vec<T, 2>>(words[k]);
      } else {
        CK_UNROLL
        for (int k = i; k < i + 4; ++k) {
          pairs[k] = load_vec<2>(reinterpret_cast<const T*>(box + pair_offset(k)));
        }
      }
    }
  }

  // From a box of half the width, each of whose elements serves a pair.
  CK_DEVICE void read_doubled(const u8* box) {
    CK_UNROLL
    for (int i = 0; i < 2 * groups; ++i) {
      const u32 offset = swizzled<row_bytes / 2>(row(i % 2), column(i / 2) / 2 * sizeof(T));
      const T value = load(reinterpret_cast<const T*>(box + offset));
      pairs[i][0] = value;
      pairs[i][1] = value;
    }
  }

  CK_DEVICE void write(u8* box) const {
    CK_UNROLL
    for (int i = 0; i < 2 * groups; i += 4) {
      if constexpr (sizeof(T) == 2) {
        Vec<u32, 4> words;
        CK_UNROLL
        for (int k = 0; k < 4; ++k) words[k] = bit_cast<u32>(pairs[i + k]);
        stmatrix(shared_address(box) + matrix_row_offset(i), words);
      } else {
        CK_UNROLL
        for (int k = i; k < i + 4; ++k) {
          store_vec(reinterpret_cast<T*>(box + pair_offset(k)), pairs[k]);
        }
      }
    }
  }

 private:
  static CK_DEVICE u32 pair_offset(int i) {
    return swizzled<row_bytes>(row(i % 2), column(i / 2) * sizeof(T));
  }

  // This lane's row of the four matrices from pair `i` on.
  static CK_DEVICE u32 matrix_row_offset(int i) {
    return swizzled<row_bytes>(lane_index() % 16, (i / 2 + lane_index() / 16) * 16);
  }
};

// Reduces each column of a chunk's first `rows` rows, and stores that at `totals`, or merges it
// there.
template <int Columns, class Reducer>
CK_DEVICE void reduce_rows(const Chunk<f32, Columns>& chunk, int rows, Reducer* totals,
                           bool merges) {
  constexpr int count = Columns / 4;
  Reducer values[count];
  CK_UNROLL
  for (int i = 0; i < count; ++i) {
    values[i] = chunk.row(0) < rows ? Reducer{chunk.pairs[i / 2 * 2][i % 2]} : Reducer{};
    if (chunk.row(1) < rows) values[i].add(chunk.pairs[i / 2 * 2 + 1][i % 2]);
  }
  // Eight lanes share a column. In each round a lane keeps half of its values and trades the rest.
  static_for<3>([&](auto round) {
    constexpr int distance = 16 >> round.value, kept = count >> (round.value + 1);
    const bool upper = lane_index() & distance;
    CK_UNROLL
    for (int i = 0; i < kept; ++i) {
      Reducer own = values[i], traded = values[i + kept];
      opaque(own);  // or the choice below becomes an index, into local memory
      if (upper) {
        const Reducer lower = own;
        own = traded;
        traded = lower;
      }
      own.merge(shuffle_xor(traded, distance));
      values[i] = own;
    }
  });
  CK_UNROLL
  for (int i = 0; i < count / 8; ++i) {
    const int position = lane_index() / 4 * (count / 8) + i;
    Reducer* total = totals + chunk.column(position / 2) + position % 2;
    if (merges) values[i].merge(load(total));
    store(total, values[i]);
  }
}

// Gives `reducer` this lane's values in row `row(h)` of a chunk's first `columns` columns.
template <int Columns, class Reducer>
CK_DEVICE void reduce_columns(const Chunk<f32, Columns>& chunk, int h, int columns,
                              Reducer& reducer) {
  Vec<f32, Columns / 4> values;
  CK_UNROLL
  for (int i = 0; i < Columns / 4; ++i) values[i] = chunk.pairs[i / 2 * 2 + h][i % 2];
  const int rest = max(columns - chunk.column(0), 0);
  add_all(reducer, values, columns >= Columns ? Columns / 4 : rest / 8 * 2 + min(rest % 8, 2));
}

}  // namespace ck::hopper
