// Walks one block through its range of K: tiles pass through a ring of shared-memory stages, and
// the loads for later tiles are in flight while the waves multiply the present one. The loaders,
// tiles and products are the same in both orders in which a step can do its work.

#pragma once

#include "arch/buffer.h"
#include "arch/matrix_unit.h"
#include "kernels/gemm/scheduler.h"
#include "kernels/gemm/tiled/fragments.h"
#include "kernels/gemm/tiled/scales.h"
#include "kernels/gemm/tiled/timeline.h"
#include "kernels/gemm/tiled/wave_product.h"
#include "kernels/gemm/window_map.h"

namespace ck {

enum class StepOrder {
  // Store, synchronize, request, multiply. Other waves of the SIMD fill the matrix unit meanwhile.
  phased,
  // A wave has its SIMD to itself, or nearly, and so puts all else between its own products.
  interleaved,
};

template <class Problem>
class MainLoop {
  using Unit = typename Problem::Unit;
  using Maps = FactorsOf<Problem>;
  using Wave = WaveProduct<Problem>;
  using Accumulator = typename Problem::Accumulator;
  static constexpr int count = Problem::accumulators;
  static constexpr int stages = Problem::stages;
  static constexpr int depth = Problem::tile_k;
  static constexpr bool is_async = Problem::async_a || Problem::async_b;
  static constexpr bool is_scaled = Problem::a_scale_block || scales_sums<Problem>;

  // If not 0, the unit's sums start afresh after this many values of k, and are added to the totals
  // in full precision, times their scales.
  static constexpr int span = Problem::promotion_span;

  template <bool async, class T, class Map, int lines>
  using Loader = Conditional<!async, RegisterLoader<Problem, T, Map, lines>,
                             Conditional<is_amd, DirectLoader<Problem, T, Map, lines>,
                                         AsyncLoader<Problem, T, Map, lines>>>;
  using LoaderA = Loader<Problem::async_a, typename Unit::A, typename Maps::A, Problem::tile_m>;
  using LoaderB = Conditional<
      dequantizes<Problem>,
      RegisterLoader<Problem, typename Unit::B, typename Maps::B, Problem::tile_n, TileDequantizer>,
      Loader<Problem::async_b, typename Unit::B, typename Maps::B, Problem::tile_n>>;

  template <int lines>
  using Scales = ScaleTile<Accumulator, lines, depth, span ? span : depth>;

  struct PlainStage {
    typename LoaderA::Tile a;
    typename LoaderB::Tile b[count];
  };
  struct ScaledStage : PlainStage {
    Scales<Problem::tile_m> a_scales;
    Scales<Problem::tile_n> b_scales[count];
  };
  using Stage = Conditional<is_scaled, ScaledStage, PlainStage>;

 public:
  using Ring = Stage[stages];
  using Totals = typename Wave::template Sums<Accumulator>;

  // Adds the products of `work`, which has at least one step, to `totals`.
  template <StepOrder order>
  static CK_DEVICE void run(const Problem& problem, const WorkTile<i64>& work, Ring& ring,
                            Totals& totals) {
    const Maps maps = {problem, work.batch, work.group};
    const Panel rows = {work.row, work.row_end, work.k};
    const Panel columns = {work.column, problem.n, work.k};
    LoaderA a(maps.a(), rows);
    LoaderB b0 = b_loader(maps, 0, columns);
    LoaderB b1 = b_loader(maps, count - 1, columns);
    auto a_scales = a_scale_loader(maps, rows);
    auto b0_scales = b_scale_loader(maps, 0, columns);
    auto b1_scales = b_scale_loader(maps, count - 1, columns);
    // Calls `body(loader, tile_of)` for the loaders in use. `tile_of(stage)` is its destination.
    const auto for_each_loader = [&](const auto& body) {
      body(a, [](auto& stage) -> auto& { return stage.a; });
      body(b0, [](auto& stage) -> auto& { return stage.b[0]; });
      if constexpr (count == 2) body(b1, [](auto& stage) -> auto& { return stage.b[1]; });
      if constexpr (Problem::a_scale_block > 0) {
        body(a_scales, [](auto& stage) -> auto& { return stage.a_scales; });
      }
      if constexpr (scales_sums<Problem>) {
        body(b0_scales, [](auto& stage) -> auto& { return stage.b_scales[0]; });
        if constexpr (count == 2) {
          body(b1_scales, [](auto& stage) -> auto& { return stage.b_scales[1]; });
        }
      }
    };

    // K is walked backward. Only its last tile can be ragged, so the loop itself needs no masks.
    const i64 k = work.k.begin + i64{work.k.steps - 1} * depth;
    if constexpr (order == StepOrder::phased) {
      run_in_phases(for_each_loader, k, work.k.steps, ring, totals);
    } else {
      // A's moves come first, and then those of each B.
      const auto move = [&](auto n, Stage& next, Stage& freed, Source source) {
        if constexpr (constexpr int later = n.value - LoaderA::moves; later < 0) {
          a.template move<n.value>(next.a, freed.a, source);
        } else {
          constexpr int which = later / LoaderB::moves;
          (which ? b1 : b0)
              .template move<later % LoaderB::moves>(next.b[which], freed.b[which], source);
        }
      };
      run_interleaved(for_each_loader, move, k, work.k.steps, ring, totals);
    }
  }

 private:
  template <class Loaders>
  static CK_DEVICE void run_in_phases(const Loaders& for_each_loader, i64 k, int steps, Ring& ring,
                                      Totals& totals) {
    static_for<max(stages - 1, 1)>([&](auto step) {
      for_each_loader([&](auto& loader, auto tile_of) {
        if (step == 0 || (step < lookahead(loader) && step < steps)) {
          loader.template fetch<decltype(step)::value == 0>(tile_of(ring[step]),
                                                            {k - step * depth});
        }
      });
      if constexpr (is_async) close_copy_group();
    });

    const Wave wave;
    int stage = 0;
    CK_NO_UNROLL
    do {
      for_each_loader([&](auto& loader, auto tile_of) { loader.commit(tile_of(ring[stage])); });
      if constexpr (is_async) await_copy_groups<stages - 2>();
      sync_block();
      for_each_loader([&](auto& loader, auto tile_of) {
        // An async loader refills the stage that the barrier has just freed.
        Stage& freed = ring[stage ? stage - 1 : stages - 1];
        if (steps > lookahead(loader)) {
          loader.template fetch<false>(tile_of(freed), {k - lookahead(loader) * depth});
        }
      });
      if constexpr (is_async) close_copy_group();
      multiply(wave, ring[stage], totals);
      if constexpr (stages == 1) sync_block();
      stage = stage + 1 < stages ? stage + 1 : 0;
      k -= depth;
    } while (--steps > 0);
  }

  // A step multiplies tile t from registers. Once all waves have read that, the loaders store tile
  // t + 1 and request tile t + 2; once all have stored, the fragments of t + 1 replace those of t.
  // The last two steps request void tiles, so the loop is one basic block, with no tail.
  template <class Loaders, class Move>
  static CK_DEVICE void run_interleaved(const Loaders& for_each_loader, const Move& move, i64 k,
                                        int steps, Ring& ring, Totals& totals) {
    static_assert(is_amd && wave_size == 64 && span == 0 && stages == (is_async ? 2 : 1));
    static_assert(!dequantizes<Problem>);
    constexpr int direct_loads = LoaderA::direct_loads + count * LoaderB::direct_loads;
    constexpr int moves = LoaderA::moves + count * LoaderB::moves;
    using Time = Timeline<Fragments<Problem>, moves>;
    const auto await_next_tile = [] {
      if constexpr (is_async) await_direct_loads<direct_loads>();
      sync_shared();
    };

    for_each_loader(
        [&](auto& loader, auto tile_of) { loader.template fetch<true>(tile_of(ring[0]), {k}); });
    for_each_loader([&](auto& loader, auto tile_of) {
      sched_barrier();
      loader.commit(tile_of(ring[0]));
      loader.template fetch<false>(tile_of(ring[stages - 1]), {k - depth, steps < 2});
    });
    await_next_tile();
    Fragments<Problem> fragments;
    CK_UNROLL
    for (int n = 0; n < Time::reads; ++n) {
      sched_barrier();
      fragments.read(n, ring[0]);
    }

    fragments.prepare(totals);
    u32 stage = 0;
    CK_NO_UNROLL
    do {
      add_products<0, Time::first_barrier>(fragments, totals);
      sync_shared();

      Stage& freed = ring[stage];
      stage ^= stages - 1;
      Stage& next = ring[stage];
      const Source source = {k - 2 * depth, steps < 3};
      static_for<moves>([&](auto n) {
        add_products<Time::move(n.value - 1), Time::move(n.value)>(fragments, totals);
        move(n, next, freed, source);
      });
      add_products<Time::last_move, Time::second_barrier>(fragments, totals);
      await_next_tile();
      replace_fragments<Time>(next, fragments, totals);
      sched_barrier();

      k -= depth;
    } while (--steps != 0);
    if constexpr (is_async) await_direct_loads<0>();  // void tiles are written too
  }

  // Issues the step's last products, and among them the reads of the fragments from `n` on. Behind
  // a closure, LLVM 20 would lose sight of the variable that is read: see `load_direct`.
  template <class Time, int n = 0>
  static CK_DEVICE void replace_fragments(Stage& next, Fragments<Problem>& fragments,
                                          Totals& totals) {
    add_products<Time::read(n - 1), Time::read(n)>(fragments, totals);
    fragments.read(n, next);
    if constexpr (n + 1 < Time::reads) replace_fragments<Time, n + 1>(next, fragments, totals);
  }

  // The compiler would gather like instructions, if it were free to.
  template <int first, int end>
  static CK_DEVICE void add_products(const Fragments<Problem>& fragments, Totals& totals) {
    if constexpr (first < end) {
      sched_barrier();
      static_for<end - first, first>(
          [&](auto n) { fragments.template add_product<n.value>(totals); });
      sched_barrier();
    }
  }

  // How many steps ahead a loader reads.
  template <class AnyLoader>
  static CK_DEVICE int lookahead(const AnyLoader&) {
    return AnyLoader::is_async ? stages - 1 : 1;
  }

  static CK_DEVICE LoaderB b_loader(const Maps& maps, int which, const Panel& columns) {
    if constexpr (dequantizes<Problem>) {
      return {maps.b(which), columns, maps, which};
    } else {
      return {maps.b(which), columns};
    }
  }

  template <int lines, int line_block, int block, class Map>
  static CK_DEVICE auto scale_loader(const Map& map, const Panel& panel) {
    return ScaleLoader<Scales<lines>, Map, line_block, block, Problem::threads>(map, panel);
  }

  static CK_DEVICE auto a_scale_loader(const Maps& maps, const Panel& rows) {
    if constexpr (Problem::a_scale_block > 0) {
      return scale_loader<Problem::tile_m, 1, Problem::a_scale_block>(maps.a_scales(), rows);
    } else {
      return 0;
    }
  }

  static CK_DEVICE auto b_scale_loader(const Maps& maps, int which, const Panel& columns) {
    if constexpr (scales_sums<Problem>) {
      return scale_loader<Problem::tile_n, Form<Problem>::b_scale_columns, Problem::b_scale_block>(
          maps.b_scales(which), columns);
    } else {
      return 0;
    }
  }

  static CK_DEVICE void multiply(const Wave& wave, Stage& stage, Totals& totals) {
    if constexpr (span == 0) {
      wave.template multiply<depth>(stage.a, stage.b, 0, totals);
    } else {
      CK_NO_UNROLL
      for (int k = 0; k < depth; k += span) {
        typename Wave::template Sums<typename Unit::Accumulator> sums = {};
        wave.template multiply<span>(stage.a, stage.b, k, sums);
        Wave::for_each_sum([&](int which, int i, int j, int e) {
          Accumulator sum = sums[which][i][j][e];
          if constexpr (Problem::a_scale_block > 0) {
            sum *= stage.a_scales.read(wave.own_row() + Wave::row_step(i, e), k);
          }
          if constexpr (scales_sums<Problem>) {
            sum *= stage.b_scales[which].read(wave.own_column() + Wave::column_step(j, e), k);
          }
          totals[which][i][j][e] += sum;
        });
      }
    }
  }
};

}  // namespace ck
