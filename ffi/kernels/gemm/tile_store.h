// Runs the epilogue over one tile with all threads of a block, whatever holds the accumulators.
// Each thread keeps to one run of columns, so a row is stored by neighbouring threads in wide
// accesses, and a sum over rows stays in registers until the end.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/epilogue.h"

namespace ck {

// `Problem` gives `threads`, `tile_m`, `tile_n` and `store_run`.
template <class Problem>
class TileStore {
  using Steps = Epilogue<Problem>;
  static constexpr int run = Problem::store_run;
  static constexpr int threads_per_row = Problem::tile_n / run;
  static constexpr int rows_at_once = Problem::threads / threads_per_row;

 public:
  using Products = typename Steps::template Products<run>;

  // Shared memory for `finish_sums`.
  struct alignas(16) Scratch {
    u8 bytes[Steps::has_sums ? Problem::threads * run * sizeof(f64) : 16];
  };

  CK_DEVICE TileStore(const Problem& problem, i64 batch, int split, i64 first_row, i64 first_column)
      : steps_(problem, batch, split),
        first_row_(first_row),
        column_(first_column + local_column()),
        rows_(count_before<Problem::tile_m>(first_row, problem.m)),
        count_(count_before<run>(column_, problem.n)),
        is_interior_(rows_ == Problem::tile_m && first_column + Problem::tile_n <= problem.n) {}

  // Finishes `rows` rows from `first` on. `products_at(row, column)` counts both within the tile.
  template <int rows, class Source>
  CK_DEVICE void store_rows(int first, const Source& products_at) {
    constexpr int turns = rows / rows_at_once;
    if constexpr (turns > 0 && rows % rows_at_once == 0) {
      if (is_interior_) {
        // Several rows' operands are requested together, to wait for memory once.
        constexpr int together = min(turns & -turns, 4);
        CK_NO_UNROLL
        for (int turn = 0; turn < turns; turn += together) {
          finish<together>(first + turn * rows_at_once + local_row(), run, products_at);
        }
        return;
      }
    }
    const int end = count_ > 0 ? min(first + rows, rows_) : 0;
    CK_NO_UNROLL
    for (int row = first + local_row(); row < end; row += rows_at_once) {
      finish<1>(row, count_, products_at);
    }
  }

  // Adds up the threads' sums in a fixed order, and stores this tile's row of partial sums.
  CK_DEVICE void finish_sums(Scratch& scratch) const {
    for_each_sum([&](auto i) {
      auto total = get<i.value>(totals_);
      auto* slots = reinterpret_cast<decltype(total)*>(scratch.bytes) + thread_index();
      sync_block();
      store_vec(&(*slots)[0], total);
      sync_block();
      if (local_row() > 0) return;
      CK_NO_UNROLL
      for (int row = 1; row < rows_at_once; ++row) {
        add_to(total, load_vec<run>(&slots[row * threads_per_row][0]));
      }
      steps_.template write_result<i.value>(first_row_ / Problem::tile_m, column_, total, count_);
    });
  }

 private:
  static CK_DEVICE int local_row() { return thread_index() / u32{threads_per_row}; }
  static CK_DEVICE int local_column() { return thread_index() % u32{threads_per_row} * run; }

  template <class Body>
  static CK_DEVICE void for_each_sum(const Body& body) {
    static_for<Steps::result_count>([&](auto i) {
      if constexpr (Steps::template StoreAt<i.value>::kind == StoreKind::sum) body(i);
    });
  }

  template <int turns, class Source>
  CK_DEVICE void finish(int row, int count, const Source& products_at) {
    typename Steps::template Inputs<run> inputs[turns];
    CK_UNROLL
    for (int turn = 0; turn < turns; ++turn) {
      inputs[turn] =
          steps_.template read<run>(first_row_ + row + turn * rows_at_once, column_, count);
    }
    CK_UNROLL
    for (int turn = 0; turn < turns; ++turn, row += rows_at_once) {
      const auto outputs =
          Steps::template apply<run>(products_at(row, local_column()), inputs[turn]);
      steps_.template write<run>(first_row_ + row, column_, outputs, count);
      for_each_sum([&](auto i) { add_to(get<i.value>(totals_), get<i.value>(outputs)); });
    }
  }

  const Steps steps_;
  const i64 first_row_;
  const i64 column_;
  const int rows_;   // of the tile that exist
  const int count_;  // of this thread's columns that exist
  const bool is_interior_;
  typename Steps::template Outputs<run> totals_ = {};
};

}  // namespace ck
