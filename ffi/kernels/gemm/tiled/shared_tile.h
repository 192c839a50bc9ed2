// A tile of A or B in shared memory, swizzled so that neither filling nor reading it meets bank
// conflicts. A *line* is a row of A or a column of B.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/matrix.h"

namespace ck {

enum class TileLayout {
  k_major,     // each line is contiguous
  transposed,  // the same, but filled from a matrix in which it is not
  line_major,  // each value of k is contiguous
};

template <class T, int lines, int depth, TileLayout layout>
struct alignas(16) SharedTile {
  static constexpr bool is_k_major = layout != TileLayout::line_major;
  static constexpr int chunk = 16 / sizeof(T);  // the elements that the swizzle keeps together

  T elements[lines * depth];

  CK_DEVICE T* at(int line, int k) {
    constexpr u32 width = is_k_major ? depth : lines;
    const u32 row = is_k_major ? line : k;
    const u32 column = is_k_major ? k : line;
    // The banks span 8 chunks. Readers take one chunk from each of 8 successive rows, and a
    // transposing writer takes one from every eighth row.
    constexpr u32 chunks = min(width / chunk, 8u);
    u32 key = row / (8 / chunks);
    if constexpr (layout == TileLayout::transposed) key ^= key / chunks;
    return elements + row * width + (column ^ key % chunks * chunk);
  }

  // N values of one line, from a multiple of N on.
  template <int N>
  CK_DEVICE Vec<T, N> read(int line, int k) {
    static_assert(is_k_major);
    constexpr int piece = min(N, chunk);
    Vec<Vec<T, piece>, N / piece> pieces;
    CK_UNROLL
    for (int i = 0; i < N / piece; ++i) pieces[i] = load_vec<piece>(at(line, k + i * piece));
    return join(pieces);
  }
};

}  // namespace ck
