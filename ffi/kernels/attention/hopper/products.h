// Tiles of Q, K, V and dO in shared memory, and the two products that attention takes of them.

#pragma once

#include "arch/hopper/tma.h"
#include "arch/hopper/wgmma.h"

namespace ck::hopper::attention {

constexpr int wgmma_depth = wgmma_depth_bytes / 2;  // in 16-bit values

// The tokens from `token` on, of the heads from `head` on.
struct TileOrigin {
  int batch, token, head;
};

// The column of a head that comes first in its tiles. Where a head's rows end in the middle of a
// 32-byte sector, the next head's tiles begin with 8 zeros, so that loads and stores stay aligned.
template <class Problem>
CK_DEVICE int first_column_of(int head) {
  return Problem::shifts_odd_heads ? head % 2 * -8 : 0;
}

// `Rows` vectors of `Width` values, as swizzled boxes of `BoxColumns` one after another. TMA fills
// what lies beyond a head's width, or beyond the last token, with zeros.
template <class T, int Rows, int Width, int BoxColumns>
struct HeadTile {
  using Element = T;
  static constexpr int rows = Rows, width = Width;
  static constexpr int boxes = ceil_div(Width, BoxColumns);
  static constexpr int row_bytes = BoxColumns * sizeof(T);
  static constexpr int box_bytes = Rows * row_bytes;
  static constexpr int bytes = boxes * box_bytes;

  SharedAddress start;

  CK_DEVICE void load(const TensorMap& map, TileOrigin at, int first_column,
                      Barrier arrived) const {
    CK_UNROLL
    for (int box = 0; box < boxes; ++box) {
      tma_load(start + box * box_bytes, map,
               {first_column + box * BoxColumns, at.head, at.token, at.batch}, arrived);
    }
  }

  static constexpr CK_DEVICE u32 offset(int row, int column) {
    return column / BoxColumns * box_bytes + row * row_bytes + column % BoxColumns * sizeof(T);
  }

  // `row` is a multiple of 8, and `column` begins a box.
  CK_DEVICE HeadTile from(int row, int column) const { return {start + offset(row, column)}; }

  // The `wgmma` descriptors for a sum along the rows, and for one down the columns.
  CK_DEVICE u64 along_rows() const { return matrix_descriptor<row_bytes, 0>(start); }
  CK_DEVICE u64 down_columns() const { return matrix_descriptor<row_bytes, box_bytes>(start); }
};

// A warpgroup's 64 rows of `Columns` sums. A lane has two rows, and pairs of columns in each.
template <int Columns>
struct Sums {
  static constexpr int count = Columns / 2;

  f32 values[count];

  // Which of the lane's two rows holds value `i`, and how far its column is from the lane's first.
  static constexpr CK_DEVICE int half(int i) { return i / 2 % 2; }
  static constexpr CK_DEVICE int column(int i) { return i / 4 * 8 + i % 2; }

  CK_DEVICE f32& operator[](int i) { return values[i]; }
  CK_DEVICE f32 operator[](int i) const { return values[i]; }

  CK_DEVICE void fill(f32 value) {
    CK_UNROLL
    for (int i = 0; i < count; ++i) values[i] = value;
  }

  CK_DEVICE void scale_rows(const Vec<f32, 2>& factors) {
    CK_UNROLL
    for (int i = 0; i < count; ++i) values[i] *= factors[half(i)];
  }

  CK_DEVICE void pin() { pin_registers(values); }
};

CK_DEVICE int first_column_of_lane() { return lane_index() % 4 * 2; }
CK_DEVICE int first_row_of_warp() { return thread_index() / wave_size % warpgroup_warps * 16; }
CK_DEVICE int row_of_lane(int half) { return first_row_of_warp() + lane_index() / 4 + 8 * half; }

// Sums rounded to T, as the A operand of a further product.
template <class T, int Columns>
struct Weights {
  u32 words[Columns / wgmma_depth][4];

  CK_DEVICE void round(const Sums<Columns>& sums) {
    CK_UNROLL
    for (int i = 0; i < sums.count; i += 2) {
      words[i / 8][i / 2 % 4] = bit_cast<u32>(convert<T>(Vec<f32, 2>{sums[i], sums[i + 1]}));
    }
  }

  // Keeps the compiler from moving the rounding in among the products, which would serialize them.
  CK_DEVICE void pin() {
    CK_UNROLL
    for (auto& four : words) pin_registers(four);
  }
};

// Starts a group of products: the dot products of 64 rows of `left` with the rows of `right`.
template <class Left, class Right>
CK_DEVICE void start_dot_products(Sums<Right::rows>& sums, Left left, Right right) {
  using T = typename Left::Element;
  const u64 a = left.along_rows(), b = right.along_rows();
  wgmma_fence();
  CK_UNROLL
  for (int k = 0; k < Left::width; k += wgmma_depth) {
    wgmma_async<T, T, true, true>(sums.values, advance_descriptor(a, Left::offset(0, k)),
                                  advance_descriptor(b, Right::offset(0, k)), k > 0);
  }
  wgmma_commit();
}

// Starts a group of products that adds the weighted rows of `tile` to `sums`, or unless `add`, puts
// them there.
template <int Columns, class T, class Tile>
CK_DEVICE void start_weighted_sums(Sums<Columns>& sums, Weights<T, Tile::rows>& weights, Tile tile,
                                   bool add = true) {
  const u64 b = tile.down_columns();
  weights.pin();
  sums.pin();
  wgmma_fence();
  CK_UNROLL
  for (int k = 0; k < Tile::rows; k += wgmma_depth) {
    wgmma_async<T, false>(sums.values, weights.words[k / wgmma_depth],
                          advance_descriptor(b, Tile::offset(k, 0)), add || k > 0);
  }
  wgmma_commit();
}

// Scales, rounds and stores the lane's row `half`, if it `exists`, from column `start` on of a
// `row` of `width`. Both are multiples of 8. Neighbouring lanes trade pairs of 16-bit values, so
// that each store fills its sectors.
template <int Columns, class T>
CK_DEVICE void store_row(const Sums<Columns>& sums, int half, f32 factor, T* row, int start,
                         int width, bool exists) {
  const auto pair = [&](int column) {
    const int i = column / 2 + 2 * half;
    return convert<T>(Vec<f32, 2>{sums[i] * factor, sums[i + 1] * factor});
  };
  const auto is_inside = [&](int column) { return u32(start + column) < width; };
  row += start;
  if constexpr (sizeof(T) == 2) {
    const bool is_odd = lane_index() % 2;
    int first = is_odd * 8 + lane_index() % 4 / 2 * 4;
    opaque(first);  // or each store computes its whole address
    // A branch for each store would be slow, and one for all would take too many registers.
    constexpr int chunk = 64;
    CK_UNROLL
    for (int begin = 0; begin < Columns; begin += chunk) {
      const int end = min(begin + chunk, Columns);
      Vec<u32, 2> fours[chunk / 16];
      CK_UNROLL
      for (int column = begin; column < end; column += 16) {
        const u32 left = bit_cast<u32>(pair(column)), right = bit_cast<u32>(pair(column + 8));
        const u32 received = shuffle_xor(is_odd ? left : right, 1);
        fours[column % chunk / 16] = {is_odd ? received : left, is_odd ? right : received};
      }
      if (!exists) continue;
      CK_UNROLL
      for (int column = begin; column < end; column += 16) {
        if ((is_inside(column) && is_inside(column + 8)) || is_inside(column + first)) {
          store_vec(row + first + column, bit_cast<Vec<T, 4>>(fours[column % chunk / 16]));
        }
      }
    }
  } else if (exists) {
    CK_UNROLL
    for (int column = 0; column < Columns; column += 8) {
      if (is_inside(column)) store_vec(row + first_column_of_lane() + column, pair(column));
    }
  }
}

}  // namespace ck::hopper::attention
