// Norms, elementwise functions and their backwards on the CPU: the loops around the same generated
// `Problem::compute` that kernels/rows/sweep.h runs on a GPU.
//
// A task takes one segment of the columns of consecutive rows. Each stage passes over the row in
// pieces of `vector` columns, which the compiler vectorises; later stages find the row in the
// cache. Sums are kept for each column of a piece, so their order does not depend on the vector
// width of the instruction set, nor on the number of threads.

#pragma once

#include "cpu/kernel.h"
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
  static constexpr int capacity = Problem::slots * vector;  // of what is kept for every column

  template <class In>
  struct Source {
    static constexpr bool is_gathered = In::access == Access::scattered;
    static constexpr bool is_held = is_gathered && In::load == rows::Load::held;
    const typename In::Type* piece;
    typename In::Type gathered[is_held ? capacity : is_gathered ? vector : 1];
  };
  template <class Out>
  struct Sink {
    typename Out::Value piece[vector];
    Conditional<Out::accumulates, typename Out::Reducer, bool> at[Out::accumulates ? capacity : 1];
  };
  template <class R>
  struct Reduced {
    typename R::Reducer lanes[vector];
    typename R::Reducer merged[R::block ? ceil_div(capacity, max(R::block, 1)) : 1];
  };

 public:
  CK_DEVICE Rows(const Problem& problem, i64 task) : problem_(problem) {
    site_.segment = task % problem.segments;
    site_.chunk = task / problem.segments % problem.chunks;
    site_.group = task / problem.segments / problem.chunks;
    site_.base = site_.segment * problem.segment_width;
    columns_ = min(problem.width - site_.base, problem.segment_width);
  }

  CK_DEVICE void run() {
    Inputs::for_each([&](auto k, auto in) {
      if constexpr (Source<decltype(in)>::is_held) gather(k, 0, columns_);
    });
    const i64 each = ceil_div(problem_.row_count, problem_.chunks);
    const i64 end = min((site_.chunk + 1) * each, problem_.row_count);
    for (site_.row = site_.chunk * each; site_.row < end; ++site_.row) {
      ++rows_seen_;
      problem_.compute(*this);
    }
    Outputs::for_each([&](auto k, auto out) {
      if constexpr (decltype(out)::accumulates) store_accumulated<decltype(out)>(k);
    });
  }

  // What `Problem::compute` calls.

  template <int S, class Body>
  CK_DEVICE void stage(Index<S>, Body&& body) {
    for_each_ending<S>([](auto& reduced, int) { reduced = {}; });
    for (int slot = 0; slot * vector < columns_; ++slot) {
      length_ = min(columns_ - slot * vector, vector);
      locate<S>(slot * vector);
      body(slot);
      Outputs::for_each([&](auto k, auto out) {
        using Out = decltype(out);
        if constexpr (Out::stage == S && !Out::accumulates) store_piece<Out>(k, slot * vector);
      });
      for_each_ending<S>([&](auto& reduced, int block) {
        if (block) merge_lanes(reduced.lanes, reduced.merged[slot * vector / block]);
      });
    }
    for_each_ending<S>([](auto& reduced, int block) {
      if (!block) merge_lanes(reduced.lanes, reduced.merged[0]);
    });
  }

  template <class Body>
  CK_DEVICE void each(Body&& body) const {
    const int length = length_;
    CK_INDEPENDENT
    for (int i = 0; i < length; ++i) body(i);
  }

  template <int K>
  CK_DEVICE auto input(Index<K> k) const {
    return *problem_.input(k, site_);
  }

  template <int K>
  CK_DEVICE auto input(Index<K>, int, int i = 0) const {
    return get<K>(sources_).piece[i];
  }

  template <int K, class T>
  CK_DEVICE void output(Index<K>, int slot, int i, T value) {
    if constexpr (Outputs::template At<K>::accumulates) {
      get<K>(sinks_).at[slot * vector + i].add(value, rows_seen_);
    } else {
      get<K>(sinks_).piece[i] = value;
    }
  }

  template <int K, class T>
  CK_DEVICE void reduce(Index<K>, int, int i, T value) {
    get<K>(reduced_).lanes[i].add(value);
  }

  template <int K>
  CK_DEVICE auto reduced(Index<K>, int slot = 0) const {
    constexpr int block = Reductions::template At<K>::block;
    return get<K>(reduced_).merged[block ? slot * vector / max(block, 1) : 0].result();
  }

  CK_DEVICE int count() const { return columns_; }

 private:
  template <int stage, class Action>
  CK_DEVICE void for_each_ending(Action&& action) {
    Reductions::for_each([&](auto k, auto r) {
      if constexpr (decltype(r)::stage == stage) {
        action(get<decltype(k)::value>(reduced_), decltype(r)::block);
      }
    });
  }

  // Merges by halving, and leaves the lanes empty.
  template <class Reducer>
  static CK_DEVICE void merge_lanes(Reducer (&lanes)[vector], Reducer& into) {
    CK_UNROLL
    for (int half = vector / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) lanes[i].merge(lanes[i + half]);
    }
    into.merge(lanes[0]);
    for (Reducer& lane : lanes) lane = {};
  }

  template <class K>
  CK_DEVICE void gather(K k, int first, int length) {
    auto& gathered = get<K::value>(sources_).gathered;
    for (int i = 0; i < length; ++i) gathered[i] = *problem_.input(k, site_ + (first + i));
  }

  template <int stage>
  CK_DEVICE void locate(int first) {
    Inputs::for_each([&](auto k, auto in) {
      using In = decltype(in);
      auto& source = get<decltype(k)::value>(sources_);
      if constexpr (In::is_read_in(stage) && Source<In>::is_gathered) {
        if constexpr (!Source<In>::is_held) gather(k, first, length_);
        source.piece = source.gathered + (Source<In>::is_held ? first : 0);
      } else if constexpr (In::is_read_in(stage)) {
        source.piece = problem_.input(k, site_ + first);
      }
    });
  }

  template <class Out, class K>
  CK_DEVICE void store_piece(K k, int first) const {
    const auto& values = get<K::value>(sinks_).piece;
    const rows::Site site = site_ + first;
    const int length = length_;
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
        CK_INDEPENDENT
        for (int i = 0; i < length; ++i) to[i] = rows::cast_for<Out>(to, values[i]);
      }
    }
  }

  template <class Out, class K>
  CK_DEVICE void store_accumulated(K k) {
    auto& sink = get<K::value>(sinks_);
    for (int first = 0; first < columns_; first += vector) {
      length_ = min(columns_ - first, vector);
      for (int i = 0; i < length_; ++i) sink.piece[i] = sink.at[first + i].result();
      store_piece<Out>(k, first);
    }
  }

  const Problem& problem_;
  rows::Site site_ = {};
  int columns_;  // how many the segment has
  int length_;   // of the current piece
  int rows_seen_ = 0;
  typename Inputs::template Each<Source> sources_;
  typename Outputs::template Each<Sink> sinks_;
  typename Reductions::template Each<Reduced> reduced_;
};

template <class Problem>
CK_DEVICE void sweep_rows(const Problem& problem, i64 task) {
  Rows<Problem>(problem, task).run();
}

}  // namespace ck::cpu
