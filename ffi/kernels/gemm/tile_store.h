// Runs the epilogue over one tile with all threads of a block, whatever holds the accumulators.
// Each thread keeps to one run of columns, so a row is stored by neighbouring threads in wide
// accesses. A reduction over rows stays in registers until the end, and one over columns passes
// between the lanes of a wave.

#pragma once

#include "arch/device.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/scheduler.h"

namespace ck {

// `Problem` gives `threads`, `tile_m`, `tile_n` and `store_run`.
template <class Problem>
class TileStore {
  using Epilogue = ck::Epilogue<Problem>;
  static constexpr int run = Problem::store_run;
  static constexpr int threads_per_row = Problem::tile_n / run;
  static constexpr int rows_at_once = Problem::threads / threads_per_row;
  static constexpr bool reduces_columns = Epilogue::template reduces<Over::columns>;

 public:
  using Products = typename Epilogue::template Products<run>;

  // Shared memory for `finish_reductions`.
  struct alignas(16) Scratch {
    u8 bytes[Epilogue::template reduces<Over::rows>
                 ? Problem::threads * run * Epilogue::reducer_bytes
                 : 16];
  };

  // Of the columns of `tile`, this block has those from `first_column` on.
  CK_DEVICE TileStore(const Problem& problem, const WorkTile<i64>& tile, i64 first_column)
      : epilogue_(problem, tile.batch, tile.split),
        first_row_(tile.row),
        row_tile_(tile.row_tile),
        column_(first_column + local_column()),
        rows_(count_before<Problem::tile_m>(tile.row, tile.row_end)),
        count_(count_before<run>(column_, problem.n)),
        is_interior_(rows_ == Problem::tile_m && first_column + Problem::tile_n <= problem.n) {}

  // Whether the groups of a ragged M have left `tile` without rows. If so, its partial results are
  // stored, as reductions of nothing, and the block has no more to do.
  static CK_DEVICE bool dismiss_if_idle(const Problem& problem, const WorkTile<i64>& tile,
                                        i64 first_column) {
    if (ragged_axis<Problem> != Ragged::m || tile.row < tile.row_end) return false;
    if (local_row() == 0) {
      const TileStore idle(problem, tile, first_column);
      Epilogue::template for_each_result<Over::rows>(
          [&](auto i) { idle.template write_total<i.value>(get<i.value>(idle.totals_)); });
    }
    return true;
  }

  // One thread's products, from a `source` as `Epilogue::collect` takes it.
  template <class Column, class Source>
  static CK_DEVICE Products collect(Column column, const Source& source) {
    return Epilogue::template collect<run>(column, source);
  }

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
    if constexpr (reduces_columns) {
      // The lanes shuffle, so even those with nothing to store must take part.
      const int end = min(first + rows, rows_);
      CK_NO_UNROLL
      for (int top = first; top < end; top += rows_at_once) {
        const int row = top + local_row();
        finish<1>(min(row, end - 1), row < end ? count_ : 0, products_at);
      }
    } else {
      const int end = count_ > 0 ? min(first + rows, rows_) : 0;
      CK_NO_UNROLL
      for (int row = first + local_row(); row < end; row += rows_at_once) {
        finish<1>(row, count_, products_at);
      }
    }
  }

  // Merges the threads' reductions over rows in a fixed order, and stores the tile's partial
  // results.
  CK_DEVICE void finish_reductions(Scratch& scratch) const {
    Epilogue::template for_each_result<Over::rows>([&](auto i) {
      auto total = get<i.value>(totals_);
      static_assert(Problem::threads * sizeof total <= sizeof scratch);
      auto* slots = reinterpret_cast<decltype(total)*>(scratch.bytes) + thread_index();
      sync_block();
      store(slots, total);
      sync_block();
      if (local_row() > 0) return;
      CK_NO_UNROLL
      for (int row = 1; row < rows_at_once; ++row) {
        const auto others = load(slots + row * threads_per_row);
        CK_UNROLL
        for (int j = 0; j < run; ++j) total[j].merge(others[j]);
      }
      write_total<i.value>(total);
    });
  }

 private:
  static CK_DEVICE int local_row() { return thread_index() / u32{threads_per_row}; }
  static CK_DEVICE int local_column() { return thread_index() % u32{threads_per_row} * run; }

  template <int I, class Total>
  CK_DEVICE void write_total(const Total& total) const {
    const i64 row = ragged_axis<Problem> == Ragged::m ? row_tile_ : first_row_ / Problem::tile_m;
    epilogue_.template write_result<I>(row, column_, results_of(total), count_);
  }

  template <int turns, class Source>
  CK_DEVICE void finish(int row, int count, const Source& products_at) {
    typename Epilogue::template Inputs<run> inputs[turns];
    CK_UNROLL
    for (int turn = 0; turn < turns; ++turn) {
      inputs[turn] =
          epilogue_.template read<run>(first_row_ + row + turn * rows_at_once, column_, count);
    }
    CK_UNROLL
    for (int turn = 0; turn < turns; ++turn, row += rows_at_once) {
      const auto outputs = epilogue_.template apply<run>(
          first_row_ + row, column_, products_at(row, local_column()), inputs[turn]);
      epilogue_.template write<run>(first_row_ + row, column_, outputs, count);
      Epilogue::template for_each_result<Over::rows>([&](auto i) {
        if (!reduces_columns || count > 0) add_each(get<i.value>(totals_), get<i.value>(outputs));
      });
      Epilogue::template for_each_result<Over::columns>(
          [&](auto i) { reduce_columns<i.value>(first_row_ + row, get<i.value>(outputs), count); });
    }
  }

  // Stores a partial result for the columns of `row` that one wave holds.
  template <int I, class Values>
  CK_DEVICE void reduce_columns(i64 row, const Values& values, int count) const {
    constexpr u32 lanes = min(threads_per_row, wave_size);
    static_assert(wave_size % lanes == 0 && threads_per_row % lanes == 0);
    typename Epilogue::template StoreAt<I>::Reducer total;
    add_all(total, values, count);
    CK_UNROLL
    for (u32 distance = 1; distance < lanes; distance *= 2) {
      total.merge(shuffle_xor(total, distance));
    }
    if (count > 0 && thread_index() % lanes == 0) {
      epilogue_.template write_partial<I>(row, column_ / (lanes * run), total);
    }
  }

  const Epilogue epilogue_;
  const i64 first_row_;
  const int row_tile_;
  const i64 column_;
  const int rows_;   // of the tile that exist
  const int count_;  // of this thread's columns that exist
  const bool is_interior_;
  typename Epilogue::template Reducers<run> totals_ = {};
};

}  // namespace ck
