// The kernel behind norms, elementwise functions, quantization, and the backward of them all.
//
// The space is cut into groups, rows and columns. A block takes one segment of the columns, in one
// group, and sweeps one chunk of the rows, `block_rows` at a time. Each thread keeps its columns:
// `slots` vectors of `vector` elements, interleaved with its neighbours' so that accesses coalesce.
//
// A row is loaded once and stays in registers. The generated `Problem::stage` functions run on each
// element in turn; between them, reductions are merged across the row's threads. Outputs that are
// reduced down a column stay in registers until the sweep ends.

#pragma once

#include "arch/device.h"
#include "kernels/rows/combine.h"
#include "kernels/rows/operands.h"
#include "kernels/rows/reducers.h"

namespace ck::rows {

template <class Problem>
class Sweep {
  using Inputs = typename Problem::Inputs;
  using Outputs = typename Problem::Outputs;
  using Reductions = typename Problem::Reductions;
  using Column = typename Problem::Column;

  static constexpr int vector = Problem::vector;
  static constexpr int slots = Problem::slots;
  static constexpr int depth = Problem::depth;

  template <class In>
  struct Loaded {
    Vec<typename In::Type, vector> at[slots];
  };
  template <class Out>
  using Computed = Vec<typename Out::Value, vector>;
  template <class Out>
  struct Accumulated {
    Conditional<Out::accumulates, typename Out::Reducer, bool> at[slots * vector];
  };
  template <class R>
  struct Reduced {
    static constexpr int count = R::block ? slots : 1;
    typename R::Reducer at[count];
  };
  template <class R, int id>
  using Merge =
      Conditional<(Problem::cluster > 1 && !R::block),
                  ClusterMerge<typename R::Reducer, Problem::cluster, Problem::threads, id>,
                  BlockMerge<typename R::Reducer, Reduced<R>::count, Problem::threads, id>>;

  using Tile = typename Inputs::template Each<Loaded>;
  using Pending = typename Outputs::template Each<Computed>;
  using RowState = typename Reductions::template Each<Reduced>;

  // What a stage sees: one element of one row.
  struct Element {
    const Sweep& sweep;
    const Tile& tile;
    RowState& state;
    Pending& pending;
    int slot;
    int index;

    template <int K>
    CK_DEVICE auto input(Index<K>) const {
      return get<K>(tile).at[slot][index];
    }
    template <int K, class T>
    CK_DEVICE void output(Index<K>, T value) const {
      get<K>(pending)[index] = value;
    }
    template <int K, class T>
    CK_DEVICE void reduce(Index<K> k, T value) const {
      if (sweep.has_column(slot)) reducer(k).add(value);
    }
    template <int K>
    CK_DEVICE auto reduced(Index<K> k) const {
      return reducer(k).result();
    }
    // How many columns a reduction covers.
    CK_DEVICE Column count() const {
      return Problem::cluster > 1 ? Column(sweep.problem_.width) : sweep.columns_;
    }

    template <int K>
    CK_DEVICE auto& reducer(Index<K>) const {
      auto& reduced = get<K>(state);
      return reduced.at[reduced.count > 1 ? slot : 0];
    }
  };

 public:
  CK_DEVICE explicit Sweep(const Problem& problem) : problem_(problem) {
    const u32 segments = problem.segments, chunks = problem.chunks;
    const u32 row_threads = problem.row_threads;
    u32 block = Problem::backwards ? block_count() - 1 - block_index() : block_index();
    first_.segment = block % segments;
    block /= segments;
    first_.chunk = Problem::grouped ? block % chunks : block;
    first_.group = Problem::grouped ? block / chunks : 0;

    const int segment_width = row_threads * slots * vector;
    const Column start = Column(first_.segment) * segment_width;
    columns_ = min(Column(problem.width) - start, Column(segment_width));
    first_.offset = thread_index() % row_threads * vector;
    first_.column = start + first_.offset;
    thread_row_ = thread_index() / row_threads;
  }

  CK_DEVICE void run() {
    if constexpr (Problem::cluster > 1) {
      Reductions::for_each([](auto k, auto r) {
        if constexpr (!decltype(r)::block) Merge<decltype(r), decltype(k)::value>::open();
      });
    }
    const i64 stride = i64{problem_.chunks} * problem_.block_rows;
    i64 top = i64{first_.chunk} * problem_.block_rows;  // the first of the block's current rows

    // A ring of `depth` rows: the later ones are on their way while the first is worked on.
    Tile ring[depth] = {};
    static_for<depth>([&](auto d) { load_row(ring[d], top + d * stride); });
    load_held();
    CK_NO_UNROLL
    for (int turn = 0; top < problem_.row_count;) {
      static_for<depth>([&](auto d) {
        if (d > 0 && top >= problem_.row_count) return;
        compute_row(ring[d], top, turn++);
        if constexpr (Problem::loops) load_row(ring[d], top + depth * stride);
        top += stride;
      });
      if constexpr (!Problem::loops) break;
    }
    store_accumulated();
  }

 private:
  CK_DEVICE int slot_offset(int slot) const { return slot * int(problem_.row_threads) * vector; }

  CK_DEVICE bool has_column(int slot) const {
    return slot < Problem::full_slots || first_.offset + slot_offset(slot) < columns_;
  }

  // The block is whole waves, so its last threads may belong to no row.
  CK_DEVICE bool has_row(i64 top) const {
    return thread_row_ < problem_.block_rows && top + thread_row_ < problem_.row_count;
  }

  CK_DEVICE Site<Column> site(i64 top, int slot) const {
    Site<Column> at = first_ + slot_offset(slot);
    at.row = Problem::backwards ? problem_.row_count - 1 - (top + thread_row_) : top + thread_row_;
    return at;
  }

  template <class In, class K>
  CK_DEVICE void load_input(Tile& tile, K k, i64 top) const {
    CK_UNROLL
    for (int slot = 0; slot < slots; ++slot) {
      if (has_column(slot)) {
        get<K::value>(tile).at[slot] = read<vector, In>(problem_, k, site(top, slot));
      }
    }
  }

  CK_DEVICE void load_row(Tile& tile, i64 top) const {
    if (!has_row(top)) return;
    Inputs::for_each([&](auto k, auto in) {
      using In = decltype(in);
      if constexpr (In::load == Load::streamed || In::load == Load::per_row) {
        load_input<In>(tile, k, top);
      }
    });
  }

  CK_DEVICE void load_held() {
    Inputs::for_each([&](auto k, auto in) {
      if constexpr (decltype(in)::load == Load::held) load_input<decltype(in)>(held_, k, 0);
    });
  }

  // Completes `tile` with what one slot needs in this stage.
  template <int stage>
  CK_DEVICE void gather(Tile& tile, int slot) const {
    Inputs::for_each([&](auto k, auto in) {
      using In = decltype(in);
      if constexpr (In::is_read_in(stage)) {
        auto& values = get<decltype(k)::value>(tile).at[slot];
        if constexpr (In::load == Load::held) {
          values = get<decltype(k)::value>(held_).at[slot];
        } else if constexpr (In::load == Load::fetched) {
          values = read<vector, In>(problem_, k, has_column(slot) ? site(0, slot) : Site<Column>{});
        }
        // Widening again in each stage takes half the registers of keeping the wide values.
        if constexpr (Problem::keeps_narrow && In::access == Access::contiguous &&
                      sizeof(typename In::Type) < 4 && vector > 1) {
          opaque(values);
        }
      }
    });
  }

  CK_DEVICE void compute_row(Tile& tile, i64 top, int turn) {
    RowState state = {};
    static_for<Problem::stages>([&](auto stage) {
      CK_UNROLL
      for (int slot = 0; slot < slots; ++slot) {
        gather<decltype(stage)::value>(tile, slot);
        Pending pending = {};
        CK_UNROLL
        for (int index = 0; index < vector; ++index) {
          problem_.stage(stage, Element{*this, tile, state, pending, slot, index});
        }
        emit<decltype(stage)::value>(pending, top, slot);
      }
      merge<decltype(stage)::value>(state, turn);
    });
  }

  template <int stage>
  CK_DEVICE void emit(const Pending& pending, i64 top, int slot) {
    if (!has_row(top)) return;
    Outputs::for_each([&](auto k, auto out) {
      using Out = decltype(out);
      const auto& values = get<decltype(k)::value>(pending);
      if constexpr (Out::stage == stage && Out::accumulates) {
        auto& reducers = get<decltype(k)::value>(accumulated_).at;
        CK_UNROLL
        for (int i = 0; i < vector; ++i) reducers[slot * vector + i].add(values[i]);
      } else if constexpr (Out::stage == stage) {
        if (has_column(slot)) write<Out>(problem_, k, site(top, slot), values);
      }
    });
  }

  template <int stage>
  CK_DEVICE void merge(RowState& state, int turn) const {
    const auto for_each_ending = [&](auto action) {
      Reductions::for_each([&](auto k, auto r) {
        using R = decltype(r);
        if constexpr (R::stage == stage) {
          const int threads = R::block ? R::block / vector : int(problem_.row_threads);
          const bool in_block = R::block || Problem::cluster == 1;
          action(Merge<R, decltype(k)::value>{}, get<decltype(k)::value>(state).at, threads,
                 in_block);
        }
      });
    };
    bool crosses_waves = false;
    for_each_ending([&](auto merger, auto& reducers, int threads, bool in_block) {
      merger.post(reducers, threads, turn);
      crosses_waves |= in_block && threads > wave_size;
    });
    if (crosses_waves) sync_block();
    for_each_ending([&](auto merger, auto& reducers, int threads, bool) {
      merger.collect(reducers, threads, turn);
    });
  }

  CK_DEVICE void store_accumulated() {
    Outputs::for_each([&](auto k, auto out) {
      using Out = decltype(out);
      if constexpr (Out::accumulates) {
        auto& reducers = get<decltype(k)::value>(accumulated_).at;
        if constexpr (Problem::block_rows > 1) {
          merge_rows<Problem::threads>(reducers, problem_.row_threads, problem_.block_rows);
        }
        CK_UNROLL
        for (int slot = 0; slot < slots; ++slot) {
          Computed<Out> values;
          CK_UNROLL
          for (int i = 0; i < vector; ++i) values[i] = reducers[slot * vector + i].result();
          if (thread_row_ == 0 && has_column(slot)) write<Out>(problem_, k, site(0, slot), values);
        }
      }
    });
  }

  const Problem& problem_;
  Site<Column> first_ = {};  // of the thread's first slot
  Column columns_;           // how many the block's segment has
  int thread_row_;
  Tile held_ = {};
  typename Outputs::template Each<Accumulated> accumulated_ = {};
};

template <class Problem>
CK_DEVICE void sweep(const Problem& problem) {
  Sweep<Problem>(problem).run();
}

}  // namespace ck::rows
