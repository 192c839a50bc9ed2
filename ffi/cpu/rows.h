// Norms, elementwise functions and their backwards on the CPU: the loops around the same generated
// `Problem::compute` that kernels/rows/sweep.h runs on a GPU.
//
// A task takes one segment of the columns of consecutive rows. Each stage passes over the row in
// pieces, which the compiler vectorises; later stages find the row in the cache. Short rows go
// through each stage in batches: alone, one would mostly wait for its own sums and quotients.

#pragma once

#include "arch/cpu_runs.h"
#include "arch/cpu_streams.h"
#include "cpu/column_reducers.h"
#include "cpu/kernel.h"
#include "cpu/lane_reducers.h"
#include "cpu/rounding.h"
#include "kernels/rows/operands.h"
#include "kernels/rows/reducers.h"

namespace ck::cpu {

template <class Problem>
class Rows {
  using Inputs = typename Problem::Inputs;
  using Outputs = typename Problem::Outputs;
  using Reductions = typename Problem::Reductions;
  using Access = rows::Access;

  static constexpr int vector = Problem::vector;
  static constexpr int batch = Problem::batch;
  static constexpr int batch_elements = 2048;               // which stay in the first-level cache
  static constexpr int capacity = Problem::slots * vector;  // of what is kept for every column
  // A long running sum loses accuracy, so a lane adds up only so many pieces.
  static constexpr int terms = 16;
  static constexpr int lookahead = 512;  // elements

  template <class In>
  struct Source {
    static constexpr bool is_gathered = In::access == Access::scattered;
    static constexpr bool is_held = is_gathered && In::load == rows::Load::held;
    static constexpr bool is_whole = is_held || (is_gathered && Problem::keeps_gathered_rows);
    static constexpr bool is_copied = is_gathered || In::access == Access::picked;
    alignas(64) typename In::Type gathered[is_whole ? capacity : is_copied ? vector : 1];
    // What a piece outside the input's index maps reads.
    static constexpr typename In::Type zeros[vector] = {};
  };
  template <class Out>
  struct Sink {
    Columns<typename Out::Reducer, capacity> sums;
  };
  template <class R>
  struct Reduced {
    typename R::Reducer merged[R::block ? ceil_div(capacity, max(R::block, 1)) : batch];
  };
  template <class In>
  using Cursor = const typename In::Type*;

  template <class In>
  struct Widened {
    alignas(64) f32 at[is_one_of<typename In::Type, f16, bf16> ? vector : 1];
  };
  template <class Out>
  struct Computed {
    alignas(64) typename Out::Value at[vector];
  };
  template <class R>
  struct Terms {
    alignas(64) typename R::Reducer at[vector];
  };
  // One piece's values. They are local, so that the compiler can keep them in registers.
  struct Values {
    typename Inputs::template Each<Widened> widened;
    typename Outputs::template Each<Computed> computed;
    typename Reductions::template Each<Terms> terms;
  };
  template <class R>
  using LanesOf = Lanes<typename R::Reducer>;
  using Running = typename Reductions::template Each<LanesOf>;

 public:
  // The task's arrays.
  struct Memory {
    typename Inputs::template Each<Source> sources;
    typename Outputs::template Each<Sink> sinks;
    typename Reductions::template Each<Reduced> reduced;
  };

  // All that the loop over a piece may touch. It is passed by value: a compiler that cannot tell
  // that the loop's stores leave these pointers alone does not vectorise it.
  struct Piece {
    int row, first, rows_seen;  // the row counts from the start of the batch
    typename Inputs::template Each<Cursor> cursors;
    Values* values;
    Memory* memory;
  };
  template <int length>
  struct PieceOf : Piece {};

  CK_DEVICE Rows(const Problem& problem, Memory& memory, i64 task)
      : problem_(problem), memory_(memory) {
    site_.segment = task % problem.segments;
    site_.chunk = task / problem.segments % problem.chunks;
    site_.group = task / problem.segments / problem.chunks;
    site_.base = site_.segment * problem.segment_width;
    columns_ = min(problem.width - site_.base, problem.segment_width);
  }

  CK_DEVICE void run() {
    Inputs::for_each([&](auto k, auto in) {
      if constexpr (Source<decltype(in)>::is_held) gather(k, site_, columns_);
    });
    Outputs::for_each([&](auto k, auto out) {
      if constexpr (decltype(out)::accumulates) {
        for (int i = 0; i < columns_; ++i) sink(k).sums.clear(i);
      }
    });
    const i64 each = ceil_div(problem_.row_count, problem_.chunks);
    const i64 end = min((site_.chunk + 1) * each, problem_.row_count);
    const int most_rows = min(max(batch_elements / max(columns_, 1), 1), batch);
    for (site_.row = site_.chunk * each; site_.row < end; site_.row += rows()) {
      rows_ = min<i64>(end - site_.row, most_rows);
      Inputs::for_each([&](auto k, auto in) {
        using Kept = Source<decltype(in)>;
        if constexpr (Kept::is_whole && !Kept::is_held) gather(k, site_, columns_);
      });
      problem_.compute(*this);
      rows_seen_ += rows();
    }
    Outputs::for_each([&](auto k, auto out) {
      if constexpr (decltype(out)::accumulates) store_sums<decltype(out)>(k);
    });
    if (problem_.streams) native::finish_streaming();
  }

  // What `Problem::compute` calls.

  template <class Body>
  CK_DEVICE void each_row(Body&& body) const {
    for (int row = 0; row < rows(); ++row) body(row);
  }

  template <int S, class Body>
  CK_DEVICE void stage(Index<S>, Body&& body) {
    each_row([&](int row) { sweep_row<S>(body, row); });
  }

  template <int length, class Body>
  static CK_DEVICE void each(PieceOf<length> piece, Body&& body) {
    // GCC would unroll a short loop before it could vectorise it.
    if constexpr (length <= 16) {
      each_rolled(piece, body);
    } else {
      CK_INDEPENDENT
      for (int i = 0; i < length; ++i) body(i);
    }
  }

  // The same, but quicker to compile, for a program that has many loops.
  template <int length, class Body>
  static CK_DEVICE void each_rolled(PieceOf<length>, Body&& body) {
    CK_INDEPENDENT
    CK_NO_UNROLL
    for (int i = 0; i < length; ++i) body(i);
  }

  // An element's number in the task's segment of the batch.
  CK_DEVICE int position(Piece piece, int i) const {
    return piece.row * columns_ + piece.first + i;
  }

  template <int K>
  CK_DEVICE auto input(Index<K> k, int row) const {
    return read_element(k, site(row));
  }

  template <int K>
  static CK_DEVICE auto input(Index<K>, Piece piece, int i = 0) {
    return get<K>(piece.cursors)[i];
  }

  // The same for 16-bit floats, as an f32.
  template <int K>
  static CK_DEVICE f32 widened(Index<K>, Piece piece, int i) {
    return get<K>(piece.values->widened).at[i];
  }

  CK_DEVICE rows::Site site(int row) const {
    rows::Site site = site_;
    site.row += row;
    return site;
  }

  CK_DEVICE rows::Site site(Piece piece, int i = 0) const {
    return site(piece.row) + (piece.first + i);
  }

  // Finds a table's piece at `index`, for `input`.
  template <int K>
  CK_DEVICE void look_up(Index<K> k, int index, Piece& piece) {
    get<K>(piece.cursors) = find(k, site(piece).with_index(index));
  }

  // A table's element at `index`, for the row or the piece's element that `place` names.
  template <int K, class... Place>
  CK_DEVICE auto element(Index<K> k, int index, Place... place) const {
    return read_element(k, site(place...).with_index(index));
  }

  template <int K, class T>
  static CK_DEVICE void output(Index<K>, Piece piece, int i, T value) {
    if constexpr (Outputs::template At<K>::accumulates) {
      get<K>(piece.memory->sinks).sums.add(piece.first + i, value, piece.rows_seen);
    } else {
      get<K>(piece.values->computed).at[i] = value;
    }
  }

  template <int K, class T>
  static CK_DEVICE void reduce(Index<K>, Piece piece, int i, T value) {
    get<K>(piece.values->terms).at[i] = {value};
  }

  template <int K>
  CK_DEVICE auto reduced(Index<K>, int row) const {
    return get<K>(memory_.reduced).merged[row].result();
  }

  template <int K>
  CK_DEVICE auto reduced(Index<K>, Piece piece) const {
    return get<K>(memory_.reduced).merged[piece.first / Reductions::template At<K>::block].result();
  }

  CK_DEVICE int count() const { return columns_; }

 private:
  template <int K>
  CK_DEVICE auto& sink(Index<K>) const {
    return get<K>(memory_.sinks);
  }

  CK_DEVICE int rows() const { return batch > 1 ? rows_ : 1; }

  template <int K>
  CK_DEVICE auto read_element(Index<K> k, const rows::Site& site) const {
    return problem_.has(k, site) ? *problem_.input(k, site)
                                 : typename Inputs::template At<K>::Type{};
  }

  // Where the elements of a piece lie in order, if they need not be gathered one by one.
  template <int K, class In = typename Inputs::template At<K>>
  CK_DEVICE Cursor<In> find(Index<K> k, const rows::Site& site) {
    if (!problem_.has(k, site)) return Source<In>::zeros;
    if constexpr (In::access == Access::picked) {
      // The row is whole pieces, and each run of a piece picks alike: with one shuffle.
      constexpr int run = min(vector, lane_count), step = In::Picks::width * run / vector;
      const auto* from = problem_.input(k, site) - In::Picks::of(0);
      auto& to = get<K>(memory_.sources).gathered;
      CK_INDEPENDENT
      CK_NO_UNROLL
      for (int n = 0; n < vector / run; ++n) {
        static_for<run>([&](auto i) { to[n * run + i] = from[n * step + In::Picks::of(i)]; });
      }
      return to;
    } else {
      return problem_.input(k, site);
    }
  }

  // Every piece's length is a constant: `vector` while the row lasts, then a shorter one, and then
  // as little as can be stored.
  template <int stage, class Body>
  CK_DEVICE void sweep_row(Body& body, int row) {
    for_each_ending<stage>([&](auto k, auto& merged, int block) {
      if (!block) merged[row] = {};
      for (int i = 0; block && i < ceil_div(columns_, block); ++i) merged[i] = {};
    });
    constexpr int shorter = Problem::short_piece, shortest = Problem::shortest_piece;
    int first = 0;
    while (first + shorter <= columns_) {
      Running running;
      const int end = min(first + terms * vector, columns_);
      for (; first + vector <= end; first += vector) {
        run_piece<stage, vector>(body, row, first, running);
      }
      if constexpr (shorter < vector) {
        CK_NO_UNROLL
        for (; first + shorter <= end; first += shorter) {
          run_piece<stage, shorter>(body, row, first, running);
        }
      }
      merge_running<stage>(running, row);
    }
    const int rest = unsigned(columns_) % vector % shorter;
    Running unused;
    CK_NO_UNROLL
    for (int i = 0; i < rest; i += shortest) {
      run_piece<stage, shortest>(body, row, first + i, unused);
    }
  }

  template <int stage>
  CK_DEVICE void merge_running(const Running& running, int row) {
    for_each_ending<stage>([&](auto k, auto& merged, int block) {
      if (!block) merged[row].merge(get<decltype(k)::value>(running).merged());
    });
  }

  template <int stage, int length, class Body>
  CK_DEVICE void run_piece(Body& body, int row, int first, Running& running) {
    const rows::Site site = this->site(row) + first;
    Values values;
    PieceOf<length> piece = {{row, first, rows_seen_ + row + 1, {}, &values, &memory_}};
    locate<stage>(piece, site, length);
    if constexpr (length == vector) prefetch<stage, length>(row, first);
    body(piece);
    Outputs::for_each([&](auto k, auto out) {
      using Out = decltype(out);
      if constexpr (Out::stage == stage && !Out::accumulates) {
        store_piece<Out>(k, get<decltype(k)::value>(values.computed).at, site, length);
      }
    });
    for_each_ending<stage>([&](auto k, auto& merged, int block) {
      const auto* terms = get<decltype(k)::value>(values.terms).at;
      if (block || length < lane_count) {
        merged[block ? first / block : row].merge(merged_run<length>(terms));
      } else if constexpr (length >= lane_count) {
        get<decltype(k)::value>(running).template add<length>(terms);
      }
    });
  }

  template <int stage, class Action>
  CK_DEVICE void for_each_ending(Action&& action) {
    Reductions::for_each([&](auto k, auto r) {
      if constexpr (decltype(r)::stage == stage) {
        action(k, get<decltype(k)::value>(memory_.reduced).merged, decltype(r)::block);
      }
    });
  }

  template <int K>
  CK_DEVICE void gather(Index<K> k, const rows::Site& site, int length) {
    auto& gathered = get<K>(memory_.sources).gathered;
    for (int i = 0; i < length; ++i) gathered[i] = read_element(k, site + i);
  }

  // Points the cursors of the inputs that `stage` reads at their parts of `piece`.
  template <int stage>
  CK_DEVICE void locate(Piece& piece, const rows::Site& site, int length) {
    Inputs::for_each([&](auto k, auto in) {
      using In = decltype(in);
      constexpr int K = decltype(k)::value;
      if constexpr (In::is_read_in(stage) && Source<In>::is_gathered) {
        if constexpr (!Source<In>::is_whole) gather(k, site, length);
        get<K>(piece.cursors) =
            get<K>(memory_.sources).gathered + (Source<In>::is_whole ? piece.first : 0);
      } else if constexpr (In::is_read_in(stage)) {
        get<K>(piece.cursors) = find(k, site);
      }
      constexpr bool is_half = is_one_of<typename In::Type, f16, bf16>;
      if constexpr (In::is_read_in(stage) && is_half && In::access != Access::same_element) {
        cast_run<false>(get<K>(piece.cursors), get<K>(piece.values->widened).at, length);
      }
    });
  }

  // Stages after the first read from the cache and would leave memory idle, so each asks for its
  // share of the next batch. A single long stage would keep too few loads in flight.
  template <int stage, int length>
  CK_DEVICE void prefetch(int row, int first) const {
    constexpr int stages = Problem::stages;
    const int share = stages > 1 ? (stage * columns_ + first) / unsigned(stages) : first;
    const rows::Site ahead = site(stages > 1 ? row + rows() : row) + share;
    Inputs::for_each([&](auto k, auto in) {
      using In = decltype(in);
      constexpr bool moves = In::load != rows::Load::held && In::load != rows::Load::looked_up;
      if constexpr (In::access == Access::contiguous && moves) {
        if (!problem_.has(k, ahead)) return;
        constexpr int bytes = ceil_div(length * sizeof(typename In::Type), stages);
        native::prefetch_run<bytes>(problem_.input(k, ahead) + (stages > 1 ? 0 : lookahead));
      }
    });
  }

  template <bool saturates, class From, class To>
  static CK_DEVICE void cast_run(const From* from, To* to, int length) {
    const int done = saturates ? 0 : native::convert_prefix(from, to, length);
    CK_INDEPENDENT
    for (int i = done; i < length; ++i) {
      if constexpr (saturates) {
        to[i] = saturate<To>(from[i]);
      } else {
        to[i] = convert<To>(from[i]);
      }
    }
  }

  template <class Out, class T>
  CK_DEVICE void store_run(const typename Out::Value* values, T* to, int length) const {
    if constexpr (!Out::accumulates && vector * sizeof(T) % native::cache_line == 0) {
      if (length == vector && problem_.streams && native::starts_line(to)) {
        alignas(64) T cast[vector];
        cast_run<Out::saturates>(values, cast, vector);
        return native::stream_run<sizeof cast>(to, cast);
      }
    }
    cast_run<Out::saturates>(values, to, length);
  }

  template <class Out, int K>
  CK_DEVICE void store_piece(Index<K> k, const typename Out::Value* values, const rows::Site& site,
                             int length) const {
    auto* to = problem_.output(k, site);
    if constexpr (Out::access != Access::contiguous) {
      for (int i = 0; i < (Out::access == Access::scattered ? length : 1); ++i) {
        if (problem_.owns(k, site + i)) {
          *problem_.output(k, site + i) = rows::cast_for<Out>(to, values[i]);
        }
      }
    } else if (problem_.owns(k, site)) {
      if constexpr (is_same<decltype(to), i4*>) {
        for (int i = 0; i < length / 2; ++i) {
          const i8 low = rows::cast_for<Out>(to, values[2 * i]);
          to[i].bits = (low & 15) | (rows::cast_for<Out>(to, values[2 * i + 1]) & 15) << 4;
        }
      } else {
        store_run<Out>(values, to, length);
      }
    }
  }

  template <class Out, int K>
  CK_DEVICE void store_sums(Index<K> k) {
    for (int first = 0; first < columns_; first += vector) {
      const int length = min(columns_ - first, vector);
      Computed<Out> sums;
      for (int i = 0; i < length; ++i) sums.at[i] = sink(k).sums.result(first + i, rows_seen_);
      store_piece<Out>(k, sums.at, site_ + first, length);
    }
  }

  const Problem problem_;  // a copy, which no store can alias
  Memory& memory_;
  rows::Site site_ = {};
  int columns_;  // how many the segment has
  int rows_;     // and the current batch
  int rows_seen_ = 0;
};

template <class Problem>
CK_DEVICE void sweep_rows(const Problem& problem, i64 task) {
  typename Rows<Problem>::Memory memory;
  Rows<Problem>(problem, memory, task).run();
}

}  // namespace ck::cpu
