// Norms whose rows lie among each other in short runs, as those of a channels-last group norm do.
//
// Memory holds [places][rows][run], and a row is one run at each place. Alone, a row would be read
// in scraps. So a block takes `block_rows` neighbouring rows, and its threads lie along memory:
// each keeps one vector of one row's run, at `slots` places. A cluster's blocks share out the
// places.
//
// The rows are read once, into shared memory, and the generated `Problem::compute` takes them
// through its stages there; the first may work on them as they arrive. All of a thread's slots have
// the same channels, so it needs gamma for one vector only, and sums that vector's gradient as it
// goes.

#pragma once

#include "arch/device.h"
#include "kernels/rows/combine.h"
#include "kernels/rows/operands.h"
#include "kernels/rows/reducers.h"

namespace ck::rows {

template <class Problem>
class Interleaved {
  using Inputs = typename Problem::Inputs;
  using Outputs = typename Problem::Outputs;
  using Reductions = typename Problem::Reductions;

  static constexpr int vector = Problem::vector;
  static constexpr int slots = Problem::slots;
  static constexpr int depth = Problem::depth;  // slots in one turn of a loop
  static constexpr int threads = Problem::threads;
  static constexpr int run_threads = Problem::run / vector;
  static constexpr int place_threads = run_threads * Problem::block_rows;
  static constexpr int places = threads / place_threads;  // that one slot of the block covers
  static constexpr int slot_width = places * Problem::run;

  template <class In>
  static constexpr bool is_stashed = In::load == Load::streamed || In::load == Load::stashed;
  template <class In>
  struct Stashed {
    static constexpr int count = is_stashed<In> ? slots * threads : 1;
    alignas(128) Vec<typename In::Type, vector> at[count];
  };
  using Stash = typename Inputs::template Each<Stashed>;
  static_assert(sizeof(Stash) == Problem::stash_bytes);

  template <class In>
  struct Loaded {
    Vec<typename In::Type, vector> at[In::load == Load::held ? 1 : depth];
  };
  template <class Out>
  using Computed = Vec<typename Out::Value, vector>;
  template <class Out, int id>
  struct PartialSums {
    Computed<Out> of_thread[threads];
  };
  template <class R>
  using Reduced = typename R::Reducer;
  template <class R, int id>
  using Merge =
      InterleavedMerge<Reduced<R>, Problem::block_rows, Problem::row_threads, Problem::cluster, id>;

 public:
  CK_DEVICE explicit Interleaved(const Problem& problem)
      : problem_(problem), first_(first_site(thread_index())) {}

  CK_DEVICE void run() {
    static_for<Problem::prefetch>([&](auto turn) { request(turn * depth); });
    Inputs::for_each([&](auto k, auto in) {
      using In = decltype(in);
      if constexpr (In::load == Load::held) {
        get<decltype(k)::value>(tile_).at[0] = read<vector, In>(problem_, k, first_place());
      }
    });
    Reductions::for_each([](auto k, auto r) { Merge<decltype(r), decltype(k)::value>::open(); });
    if constexpr (Problem::cluster > 1) arrive_in_cluster();
    problem_.compute(*this);
  }

  // What `Problem::compute` calls.

  template <int S, class Body>
  CK_DEVICE void stage(Index<S>, Body&& body) {
    const int whole = min(Problem::width / slot_width - first_.segment * slots, slots);
    constexpr bool is_arriving = S == 0 && Problem::prefetch * depth < slots;
    if constexpr (S == 0 && !is_arriving) await_turns<0>();
    int slot = 0;
    CK_NO_UNROLL
    for (; slot + depth <= whole; slot += depth) {
      if constexpr (is_arriving) {
        request(slot + Problem::prefetch * depth);
        await_turns<Problem::prefetch>();
      }
      visit<S, depth>(body, slot);
    }
    if constexpr (Problem::full_slots < slots || slots % depth != 0) {
      if constexpr (is_arriving) await_turns<0>();
      CK_NO_UNROLL
      for (; exists(first_, slot); ++slot) visit<S, 1>(body, slot);
    }
    store_results<S, true>(0);
    merge<S>();
  }

  template <class Body>
  CK_DEVICE void each(Body&& body) const {
    CK_UNROLL
    for (int i = 0; i < vector; ++i) body(i);
  }

  template <int K>
  CK_DEVICE auto input(Index<K>, int slot = 0, int i = 0) const {
    using In = typename Inputs::template At<K>;
    return get<K>(tile_).at[In::load == Load::held ? 0 : slot][In::Picks::of(i)];
  }

  CK_DEVICE Site site(int slot = 0, int i = 0) const { return shifted(first_, turn_ + slot) + i; }

  template <int K>
  CK_DEVICE void look_up(Index<K> k, int index, int slot) {
    using In = typename Inputs::template At<K>;
    get<K>(tile_).at[slot] = read<vector, In>(problem_, k, site(slot).with_index(index));
  }

  template <int K>
  CK_DEVICE auto element(Index<K> k, int index, int slot = 0, int i = 0) const {
    using In = typename Inputs::template At<K>;
    return read_element<In>(problem_, k, site(slot, i).with_index(index));
  }

  template <int K, class T>
  CK_DEVICE void output(Index<K>, int, int i, T value) {
    if constexpr (Outputs::template At<K>::accumulates) {
      get<K>(results_)[i] += value;
    } else {
      get<K>(results_)[i] = value;
    }
  }

  template <int K, class T>
  CK_DEVICE void reduce(Index<K>, int, int, T value) {
    get<K>(reduced_).add(value);
  }

  template <int K>
  CK_DEVICE auto reduced(Index<K>) const {
    return get<K>(reduced_).result();
  }

  CK_DEVICE int count() const { return Problem::width; }

 private:
  // The site of the first slot of this block's thread number `thread`.
  static CK_DEVICE Site first_site(u32 thread) {
    const u32 block = block_index();
    Site at = {};
    at.segment = block % Problem::cluster;
    at.chunk = block / Problem::cluster % Problem::chunks;
    at.group = block / Problem::cluster / Problem::chunks;
    at.row = at.chunk * Problem::block_rows + thread / run_threads % Problem::block_rows;
    at.offset = (thread / place_threads * run_threads + thread % run_threads) * vector;
    at.base = at.segment * slots * slot_width + at.offset;
    return at;
  }

  static CK_DEVICE Site shifted(Site at, int slot) {
    at.shift = slot * slot_width;
    return at;
  }

  static CK_DEVICE bool exists(const Site& first, int slot) {
    const bool is_inside = int(first.base) + slot * slot_width < Problem::width;
    return slot < slots && (Problem::full_slots == slots || is_inside);
  }

  // The thread's channels at the row's first place, which always exists.
  CK_DEVICE Site first_place() const {
    Site at = first_;
    at.base = at.offset = u32(first_.offset) % Problem::run;
    return at;
  }

  // Starts to copy one turn's slots into the stash. A wave copies just what its own lanes will
  // read, so it need not wait for the others; but 16 bytes at a time, which serve `sharers` lanes.
  CK_DEVICE void request(int first) const {
    Inputs::for_each([&](auto k, auto in) {
      using In = decltype(in);
      if constexpr (In::load == Load::streamed) {
        constexpr int copied = 16 / sizeof(typename In::Type);
        constexpr int sharers = max(copied / vector, 1), lanes = wave_size / sharers;
        const int reader = thread_index() - lane_index() + lane_index() % lanes * sharers;
        const Site source = first_site(reader);
        auto* stashed = get<decltype(k)::value>(dynamic_shared<Stash>()).at + reader;
        CK_UNROLL
        for (int d = 0; d < depth; d += sharers) {
          const int slot = first + d + lane_index() / lanes;
          if (!exists(source, slot)) continue;
          auto* to = reinterpret_cast<typename In::Type*>(stashed + slot * threads);
          const auto* from = problem_.input(k, shifted(source, slot));
          const bool has = problem_.has(k, shifted(source, slot));
          CK_UNROLL
          for (int i = 0; i < vector; i += copied) copy_async(to + i, from + i, has);
        }
      } else if constexpr (In::load == Load::stashed) {
        stash_own<In>(k, first);
      }
    });
    close_copy_group();
  }

  // The same by way of registers, for inputs that `copy_async` cannot copy. All the loads come
  // first, so that they are in flight together.
  template <class In, class K>
  CK_DEVICE void stash_own(K k, int first) const {
    Loaded<In> loaded = {};
    CK_UNROLL
    for (int d = 0; d < depth; ++d) {
      if (!exists(first_, first + d)) continue;
      loaded.at[d] = read<vector, In>(problem_, k, shifted(first_, first + d));
    }
    auto* stashed = get<K::value>(dynamic_shared<Stash>()).at + thread_index();
    CK_UNROLL
    for (int d = 0; d < depth; ++d) {
      if (first + d < slots) store(stashed + (first + d) * threads, loaded.at[d]);
    }
  }

  template <int pending>
  static CK_DEVICE void await_turns() {
    await_copy_groups<pending>();
    sync_wave();
  }

  // Takes `count` slots from `first` on through `stage`.
  template <int stage, int count, class Body>
  CK_DEVICE void visit(Body& body, int first) {
    Inputs::for_each([&](auto k, auto in) {
      using In = decltype(in);
      constexpr int K = decltype(k)::value;
      if constexpr (In::load != Load::held && In::is_read_in(stage)) {
        CK_UNROLL
        for (int d = 0; d < count; ++d) {
          if constexpr (is_stashed<In>) {
            const auto* stashed = get<K>(dynamic_shared<Stash>()).at + thread_index();
            get<K>(tile_).at[d] = load(stashed + (first + d) * threads);
          } else {
            get<K>(tile_).at[d] = read<vector, In>(problem_, k, shifted(first_, first + d));
          }
        }
      }
    });
    turn_ = first;
    CK_UNROLL
    for (int d = 0; d < count; ++d) {
      body(d);
      store_results<stage, false>(first + d);
    }
  }

  // Stores a stage's results for one slot, or with `of_row` those that have one value for each row.
  template <int stage, bool of_row>
  CK_DEVICE void store_results(int slot) const {
    Outputs::for_each([&](auto k, auto out) {
      using Out = decltype(out);
      constexpr bool is_due = Out::stage == stage && (Out::access == Access::uniform) == of_row;
      if constexpr (is_due && !Out::accumulates) {
        write<Out>(problem_, k, shifted(first_, slot), get<decltype(k)::value>(results_));
      }
    });
  }

  template <int stage>
  CK_DEVICE void merge() {
    const auto for_each_reduction = [&](auto action) {
      Reductions::for_each([&](auto k, auto r) {
        constexpr int id = decltype(k)::value;
        if constexpr (decltype(r)::stage == stage) {
          action(Merge<decltype(r), id>{}, get<id>(reduced_));
        }
      });
    };
    const auto for_each_sum = [&](auto action) {
      Outputs::for_each([&](auto k, auto out) {
        using Out = decltype(out);
        if constexpr (Out::stage == stage && Out::accumulates) {
          action(k, out, shared<PartialSums<Out, decltype(k)::value>>().of_thread);
        }
      });
    };
    const int row = first_.row % Problem::block_rows;
    bool has_posted = false;
    for_each_reduction([&](auto merger, auto& reducer) {
      merger.post(reducer, row, first_.offset / vector);
      has_posted = true;
    });
    for_each_sum([&](auto k, auto, auto& scratch) {
      store(&scratch[thread_index()], get<decltype(k)::value>(results_));
      has_posted = true;
    });
    if constexpr (stage == 0 && Problem::cluster > 1) await_cluster();  // its blocks can receive
    if (!has_posted) return;
    sync_block();
    for_each_reduction([](auto merger, auto&) { merger.publish(); });
    // While the totals are on their way.
    for_each_sum([&](auto k, auto out, auto& scratch) { store_sums<decltype(out)>(k, scratch); });
    if constexpr (Problem::cluster == 1) sync_block();
    for_each_reduction([&](auto merger, auto& reducer) { reducer = merger.collect(row); });
  }

  // Adds up an output's sums over the places, and stores them. The threads of one place do that,
  // and each output has another place, so that several waves share the work.
  template <class Out, class K>
  CK_DEVICE void store_sums(K k, const Computed<Out>* of_thread) const {
    if (thread_index() / place_threads != places - 1 - K::value * places / 4 % places) return;
    Computed<Out> sums = {};
    for (int place = 0; place < places; ++place) {
      const auto terms = load(of_thread + place * place_threads + thread_index() % place_threads);
      CK_UNROLL
      for (int i = 0; i < vector; ++i) sums[i] += terms[i];
    }
    write<Out>(problem_, k, first_place(), sums);
  }

  const Problem& problem_;
  const Site first_;
  int turn_ = 0;  // its first slot, from which `compute` counts
  typename Inputs::template Each<Loaded> tile_ = {};
  typename Outputs::template Each<Computed> results_ = {};  // of one slot, or summed over all
  typename Reductions::template Each<Reduced> reduced_ = {};
};

template <class Problem>
CK_DEVICE void interleaved(const Problem& problem) {
  Interleaved<Problem> rows(problem);
  if constexpr (Problem::overlaps) {
    release_next_kernel();
    await_previous_kernel();
  }
  rows.run();
}

}  // namespace ck::rows
