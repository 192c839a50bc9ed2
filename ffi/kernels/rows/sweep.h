// The kernel behind norms, elementwise functions, quantization, and the backward of them all.
//
// The space is cut into groups, rows and columns. A block takes one segment of the columns, in one
// group, and sweeps one chunk of the rows, `block_rows` at a time. Each thread keeps its columns:
// `slots` vectors of `vector` elements, interleaved with its neighbours' so that accesses coalesce.
//
// A row is loaded once and stays in registers. The generated `Problem::compute` takes it through
// its stages; each visits every element, and ends by merging its reductions across the row's
// threads. Outputs that are reduced down a column stay in registers until the sweep ends.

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

  // What `Problem::compute` sees: one row, and within `stage` one vector of it, and within `each`
  // one element. So it can compute each value only as often as that changes.
  class Row {
   public:
    CK_DEVICE Row(Sweep& sweep, Tile& tile, i64 top, int turn)
        : sweep_(sweep), tile_(tile), top_(top), turn_(turn) {}

    template <int S, class Body>
    CK_DEVICE void stage(Index<S>, Body&& body) {
      CK_UNROLL
      for (int slot = 0; slot < slots; ++slot) {
        sweep_.template prepare_slot<S>(tile_, slot);
        body(slot);
        sweep_.template store_slot<S>(pending_, top_, slot);
      }
      sweep_.template merge<S>(reduced_, turn_);
    }

    template <class Body>
    CK_DEVICE void each(Body&& body) const {
      CK_UNROLL
      for (int i = 0; i < vector; ++i) body(i);
    }

    // An element's number among this thread's elements of the row.
    static CK_DEVICE int position(int slot, int i) { return slot * vector + i; }

    template <int K>
    CK_DEVICE auto input(Index<K>, int slot = 0, int i = 0) const {
      using In = typename Inputs::template At<K>;
      const Tile& tile = In::load == Load::held ? sweep_.held_ : tile_;
      return get<K>(tile).at[slot][In::Picks::of(i)];
    }

    CK_DEVICE Site site(int slot = 0, int i = 0) const { return sweep_.site(top_, slot) + i; }

    // Loads a table's vector at `index`, for `input`.
    template <int K>
    CK_DEVICE void look_up(Index<K> k, int index, int slot) {
      using In = typename Inputs::template At<K>;
      auto& values = get<K>(tile_).at[slot];
      values = {};
      if (exists(slot)) values = read<vector, In>(sweep_.problem_, k, site(slot).with_index(index));
    }

    // A table's element at `index`.
    template <int K>
    CK_DEVICE auto element(Index<K> k, int index, int slot = 0, int i = 0) const {
      using In = typename Inputs::template At<K>;
      if (!exists(slot)) return typename In::Type{};
      return read_element<In>(sweep_.problem_, k, site(slot, i).with_index(index));
    }

    template <int K, class T>
    CK_DEVICE void output(Index<K>, int slot, int i, T value) {
      if constexpr (!Outputs::template At<K>::accumulates) {
        get<K>(pending_)[i] = value;
      } else if (sweep_.computes_real_row(top_)) {
        get<K>(sweep_.accumulated_).at[slot * vector + i].add(value, turn_ + 1);
      }
    }

    template <int K, class T>
    CK_DEVICE void reduce(Index<K> k, int slot, int, T value) {
      if (sweep_.has_column(slot)) reducer(k, slot).add(value);
    }

    template <int K>
    CK_DEVICE auto reduced(Index<K> k, int slot = 0) {
      return reducer(k, slot).result();
    }

    // How many columns a reduction covers.
    CK_DEVICE int count() const {
      return Problem::cluster > 1 ? int(sweep_.problem_.width) : sweep_.columns_;
    }

   private:
    CK_DEVICE bool exists(int slot) const {
      return sweep_.computes_real_row(top_) && sweep_.has_column(slot);
    }

    template <int K>
    CK_DEVICE auto& reducer(Index<K>, int slot) {
      return get<K>(reduced_).at[Reductions::template At<K>::block ? slot : 0];
    }

    Sweep& sweep_;
    Tile& tile_;
    const i64 top_;
    const int turn_;
    typename Outputs::template Each<Computed> pending_ = {};
    typename Reductions::template Each<Reduced> reduced_ = {};
  };

 public:
  CK_DEVICE explicit Sweep(const Problem& problem, u32 first_block = 0) : problem_(problem) {
    const u32 segments = problem.segments, chunks = problem.chunks;
    const u32 row_threads = problem.row_threads;
    u32 block =
        Problem::backwards ? block_count() - 1 - block_index() : block_index() - first_block;
    first_.segment = block % segments;
    block /= segments;
    // Where the sizes are constants, the remainder tells the compiler that rows fit 32 bits.
    first_.chunk = Problem::grouped || Problem::has_fixed_sizes ? block % chunks : block;
    first_.group = Problem::grouped ? block / chunks : 0;

    const i64 segment_width = row_threads * slots * vector;
    const i64 start = first_.segment * segment_width;
    columns_ = min<i64>(problem.width - start, segment_width);
    first_.offset = thread_index() % row_threads * vector;
    first_.base = start + first_.offset;
    thread_row_ = thread_index() / row_threads;
  }

  CK_DEVICE void run() {
    if constexpr (Problem::cluster > 1) {
      Reductions::for_each([](auto k, auto r) {
        if constexpr (!decltype(r)::block) Merge<decltype(r), decltype(k)::value>::open();
      });
      arrive_in_cluster();
      await_cluster();
    }
    const i64 stride = i64{problem_.chunks} * problem_.block_rows;
    i64 top = i64{first_.chunk} * problem_.block_rows;  // the first of the block's current rows

    Tile tiles[depth] = {}, next[depth] = {};
    load_rows(Problem::double_buffers ? next : tiles, top, stride);
    load_held();
    sched_barrier();  // or these are requested only once the rows have come
    CK_NO_UNROLL
    for (int turn = 0; top < problem_.row_count;) {
      // A wave can only wait for all its loads at once. So the next rows are asked for after these
      // have come, and arrive while these are worked on.
      if constexpr (Problem::double_buffers) {
        static_for<depth>([&](auto d) { tiles[d] = next[d]; });
        load_rows(next, top + depth * stride, stride);
      }
      if constexpr (Problem::prefetch > 0) {
        static_for<depth>(
            [&](auto d) { prefetch_row(top + (Problem::prefetch * depth + d) * stride); });
      }
      static_for<depth>([&](auto d) {
        if (d > 0 && top >= problem_.row_count) return;
        if (!Problem::skips_missing_rows || has_row(top)) {
          Row row(*this, tiles[d], top, turn);
          problem_.compute(row);
        }
        top += stride;
        ++turn;
      });
      if constexpr (!Problem::loops) break;
      if constexpr (!Problem::double_buffers) load_rows(tiles, top, stride);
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

  // Threads with no row must still compute one if they share a barrier or a shuffle.
  CK_DEVICE bool computes_real_row(i64 top) const {
    return Problem::skips_missing_rows || has_row(top);
  }

  CK_DEVICE Site site(i64 top, int slot) const {
    Site at = first_;
    at.shift = slot_offset(slot);
    at.row = Problem::backwards ? problem_.row_count - 1 - (top + thread_row_) : top + thread_row_;
    return at;
  }

  template <class In, class K>
  CK_DEVICE void load_input(Tile& tile, K k, i64 top) const {
    CK_UNROLL
    for (int slot = 0; slot < (In::access == Access::uniform ? 1 : slots); ++slot) {
      if (In::access == Access::uniform || has_column(slot)) {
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

  CK_DEVICE void load_rows(Tile (&tiles)[depth], i64 top, i64 stride) const {
    static_for<depth>([&](auto d) { load_row(tiles[d], top + d * stride); });
  }

  CK_DEVICE void prefetch_row(i64 top) const {
    if (!has_row(top)) return;
    Inputs::for_each([&](auto k, auto in) {
      if constexpr (decltype(in)::load == Load::streamed) {
        CK_UNROLL
        for (int slot = 0; slot < slots; ++slot) {
          const Site at = site(top, slot);
          if (has_column(slot) && problem_.has(k, at)) prefetch_l2(problem_.input(k, at));
        }
      }
    });
  }

  CK_DEVICE void load_held() {
    Inputs::for_each([&](auto k, auto in) {
      if constexpr (decltype(in)::load == Load::held) load_input<decltype(in)>(held_, k, 0);
    });
  }

  // Widening narrow values anew at each use takes half the registers of keeping them wide. Only
  // real arithmetic stops NVIDIA's assembler from keeping them: so add a zero that it cannot see.
  template <class T>
  CK_DEVICE void keep_narrow(Vec<T, vector>& values) const {
    if constexpr (Problem::keeps_narrow && is_packed<T, vector>) {
      const u32 zero = i64{problem_.row_count} >> 63;
      CK_UNROLL
      for (u32& word : values.words) word += zero;
    }
  }

  // Readies what one slot needs in this stage.
  template <int stage>
  CK_DEVICE void prepare_slot(Tile& tile, int slot) {
    Inputs::for_each([&](auto k, auto in) {
      using In = decltype(in);
      constexpr bool is_held = In::load == Load::held;
      auto& values = get<decltype(k)::value>(is_held ? held_ : tile).at[slot];
      if constexpr (In::is_read_in(stage) && In::load == Load::fetched) {
        values = read<vector, In>(problem_, k, has_column(slot) ? site(0, slot) : Site{});
      } else if constexpr (In::is_read_in(stage) && In::access == Access::contiguous) {
        // A lone narrow value would be widened in the branch that loads it, which would then wait
        // for it before the next row's loads had started.
        if constexpr (depth > 1 && !is_held && sizeof(values) < 4 && !In::is_read_before(stage)) {
          opaque(values);
        }
        if constexpr (In::is_read_before(stage) || (is_held && Problem::loops)) keep_narrow(values);
      }
    });
  }

  template <int stage, class Pending>
  CK_DEVICE void store_slot(const Pending& pending, i64 top, int slot) const {
    Outputs::for_each([&](auto k, auto out) {
      using Out = decltype(out);
      if constexpr (Out::stage == stage && !Out::accumulates) {
        if ((slot == 0 || Out::access != Access::uniform) && computes_real_row(top) &&
            has_column(slot)) {
          write<Out>(problem_, k, site(top, slot), get<decltype(k)::value>(pending));
        }
      }
    });
  }

  template <int stage, class State>
  CK_DEVICE void merge(State& state, int turn) const {
    const auto for_each_ending = [&](auto action) {
      Reductions::for_each([&](auto k, auto r) {
        using R = decltype(r);
        constexpr int id = decltype(k)::value;
        if constexpr (R::stage == stage) {
          const int threads = R::block ? R::block / vector : int(problem_.row_threads);
          action(Merge<R, id>{}, get<id>(state).at, threads);
        }
      });
    };
    bool needs_barrier = false;
    for_each_ending([&](auto merger, auto& reducers, int threads) {
      needs_barrier |= merger.post(reducers, threads, turn);
    });
    if (needs_barrier) sync_block();
    for_each_ending(
        [&](auto merger, auto& reducers, int threads) { merger.collect(reducers, threads, turn); });
  }

  CK_DEVICE void store_accumulated() {
    Outputs::for_each([&](auto k, auto out) {
      using Out = decltype(out);
      if constexpr (Out::accumulates) {
        auto& reducers = get<decltype(k)::value>(accumulated_).at;
        if (problem_.block_rows > 1) {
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
  Site first_ = {};  // of the thread's first slot
  int columns_;      // how many the block's segment has
  int thread_row_;
  Tile held_ = {};
  typename Outputs::template Each<Accumulated> accumulated_ = {};
};

template <class Problem>
CK_DEVICE void sweep(const Problem& problem, u32 first_block = 0) {
  Sweep<Problem> sweep(problem, first_block);
  if constexpr (Problem::overlaps) {
    release_next_kernel();
    await_previous_kernel();
  }
  sweep.run();
}

// Two sweeps that do not depend on each other, in one launch.
template <class Problem>
CK_DEVICE void sweep_pair(const Problem& problem) {
  if (block_index() < u32(problem.first_blocks)) {
    sweep(problem.first);
  } else {
    sweep(problem.second, problem.first_blocks);
  }
}

}  // namespace ck::rows
