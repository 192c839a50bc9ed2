// Adds up the sums of the waves that shared a strip's K, first within each block and then across
// the cluster, always in the same order. Each block ends up with its own slice of the columns.

#pragma once

#include "arch/cluster.h"
#include "kernels/gemm/streaming/main_loop.h"

namespace ck::streaming {

// Lives in shared memory.
template <class Problem>
class alignas(16) Reduction {
  using Lane = Lanes<Problem>;
  using Sum = typename Problem::Accumulator;

  static constexpr int strips = Problem::strips;  // of all accumulators
  static constexpr int strips_each = strips / Problem::accumulators;
  static constexpr int slab_rows = Problem::slab_rows;
  static constexpr int chunk = min(Lane::columns, 4);  // sums that move together
  static constexpr int row_chunks = strips * Lane::strip_columns / chunk;

 public:
  // The whole cluster calls this early, and then `add`. `rows` of the tile exist.
  CK_DEVICE void prepare(int rows) { mailbox_.open(rows * row_chunks * chunk * sizeof(Sum)); }

  CK_DEVICE void add(const LaneSums<Problem>& sums, int strip, int wave_k, int rank, int rows) {
    mailbox_.await_open();
    CK_NO_UNROLL
    for (int first_row = 0; first_row < rows; first_row += slab_rows) {
      const int count = min(rows - first_row, slab_rows);
      if (first_row > 0) sync_block();
      deposit(sums, strip, wave_k, first_row, count);
      sync_block();
      forward(first_row, count, rank);
      if (slab_rows == Problem::tile_m) break;
    }
    mailbox_.collect();
  }

  // The totals of N columns of this block's slice.
  template <int N>
  CK_DEVICE Vec<Sum, N> total(int which, int row, int column) const {
    auto total = load_vec<N>(&inbox_[0][row][which][column]);
    CK_UNROLL
    for (int sender = 1; sender < Problem::cluster; ++sender) {
      add_to(total, load_vec<N>(&inbox_[sender][row][which][column]));
    }
    return total;
  }

 private:
  // In a strip's part of the slab, the slots' chunks alternate, so that lanes use different banks.
  CK_DEVICE void deposit(const LaneSums<Problem>& sums, int strip, int wave_k, int first_row,
                         int rows) {
    CK_UNROLL
    for (int i = 0; i < Lane::row_tiles * Lane::sum_rows; ++i) {
      const int row = Lane::sum_row(i) - first_row;
      if (row < 0 || row >= rows) continue;
      Sum* line = &slab_[wave_k][row][strip * Lane::strip_columns];
      const auto chunks = split<Lane::columns / chunk>(sums[i]);
      CK_UNROLL
      for (int j = 0; j < Lane::columns / chunk; ++j) {
        store_vec(line + (j * Lane::slots + Lane::slot()) * chunk, chunks[j]);
      }
    }
  }

  CK_DEVICE void forward(int first_row, int rows, int rank) {
    constexpr u32 lane_chunks = Lane::columns / chunk, strip_chunks = Lane::slots * lane_chunks;
    CK_NO_UNROLL
    for (int item = thread_index(); item < rows * row_chunks; item += Problem::threads) {
      const u32 row = item / u32{row_chunks}, place = item % u32{row_chunks};
      const u32 strip = place / strip_chunks, slot = place % strip_chunks / lane_chunks;
      const u32 j = place % lane_chunks;
      const u32 from = strip * Lane::strip_columns + (j * Lane::slots + slot) * chunk;

      auto total = load_vec<chunk>(&slab_[0][row][from]);
      CK_UNROLL
      for (int wave = 1; wave < Problem::waves_k; ++wave) {
        add_to(total, load_vec<chunk>(&slab_[wave][row][from]));
      }
      const u32 which = strip / strips_each, column = place % (strips_each * strip_chunks) * chunk;
      Sum* to = &inbox_[rank][first_row + row][which][column % Problem::tile_n];
      mailbox_.send(column / Problem::tile_n, to, total);
    }
  }

  Mailbox<Problem::cluster> mailbox_;
  Sum slab_[Problem::waves_k][slab_rows][strips * Lane::strip_columns + 4];
  Sum inbox_[Problem::cluster][Problem::tile_m][Problem::accumulators][Problem::tile_n];
};

}  // namespace ck::streaming
