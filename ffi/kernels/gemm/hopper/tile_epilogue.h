// Runs the GEMM epilogue on a warpgroup's sums. Each warp works alone, chunk by chunk.
//
// The operands and results that the planner marks as `copied` pass through the warp's own slots in
// shared memory, which TMA fills ahead of need and empties behind. The others are read and written
// by the lanes: vectors, and whatever TMA cannot address. A narrow result of that kind is still
// `staged` in a slot, from which adjacent lanes store adjacent values.
//
// A chunk of a copied matrix that has index maps lies wholly inside them, where it is one box, or
// wholly outside, where it is skipped.

#pragma once

#include "arch/hopper/hints.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/hopper/chunk.h"
#include "kernels/gemm/hopper/epilogue_slots.h"
#include "kernels/gemm/hopper/moved_rows.h"
#include "kernels/gemm/hopper/sums.h"
#include "kernels/gemm/hopper/warp_tile.h"

namespace ck::hopper {

template <class Problem, class = typename Problem::Operands, class = typename Problem::Stores>
class TileEpilogue;

// The packs are not named as the members of `Problem` are, since g++ would confuse the two.
template <class Problem, class... AllOperands, class... AllStores>
class TileEpilogue<Problem, List<AllOperands...>, List<AllStores...>> {
  using Common = Epilogue<Problem>;
  using Layout = TileSums<Problem>;
  using Part = WarpTile<Problem>;
  using Slots = EpilogueSlots<Problem>;

  static constexpr int columns = Part::columns, chunks = Part::chunks, repeats = Part::repeats;
  static constexpr int operand_count = Common::operand_count, result_count = Common::result_count;

  template <class T>
  using ChunkOf = Chunk<T, columns>;
  using Products = ChunkOf<typename Layout::Sum>[Common::product_count];
  using Inputs = Tuple<ChunkOf<typename AllOperands::Element>...>;
  using Outputs = Tuple<ChunkOf<typename AllStores::Element>...>;
  using RowReducers = typename Common::template Reducers<2 * Layout::slabs>;  // of this lane's rows

 public:
  static constexpr int barriers = Slots::warps * Problem::operand_slots;
  static constexpr int bytes() { return Slots::result_offset(result_count); }

  static CK_DEVICE void initialize(Barrier first) {
    if constexpr (Problem::copied_operands != 0) {
      for (int i = 0; i < barriers; ++i) first[i].initialize(moves_rows<Problem> ? wave_size : 1);
    }
  }

  static CK_DEVICE void prefetch_maps(const Problem& problem) {
    static_for<operand_count>([&](auto i) {
      if constexpr (Slots::copies_operand(i.value) && !moves_rows<Problem>) {
        prefetch_tensor_map(problem.operand_map(i));
      }
    });
    static_for<result_count>([&](auto i) {
      if constexpr (Slots::copies_result(i.value)) prefetch_tensor_map(problem.result_map(i));
    });
  }

  // `warp` counts the consumers' warps.
  CK_DEVICE TileEpilogue(const Problem& problem, u8* memory, Barrier first, int warp)
      : problem(problem),
        slots{memory, warp},
        filled(first[warp * Problem::operand_slots]),
        warp(warp) {}

  // Starts to fetch the operands for the rows from `row` of a tile, before its products.
  CK_DEVICE void begin(const Tile& next, int row) {
    tile = {next};
    tile.row += row + warp % warpgroup_warps * chunk_rows;
    const Common common(problem, tile.batch, tile.split);
    if constexpr (moves_rows<Problem>) moved_rows.find(common, tile);
    static_for<operand_count>([&](auto i) { prefetch_vector(get<i.value>(common.operands)); });
    if constexpr (Problem::copied_operands != 0) {
      if (moves_rows<Problem> || elect_lane()) {
        CK_UNROLL
        for (int slot = 0; slot < min(chunks / repeats, Problem::operand_slots); ++slot) {
          load_chunk(slot * repeats, fetched() + slot);
        }
      }
    }
  }

  CK_DEVICE void finish(typename Layout::Sums& sums) {
    const Common common(problem, tile.batch, tile.split);
    Products products;
    Inputs inputs;
    RowReducers of_rows = {};
    constexpr int unrolled = Problem::unrolled_chunks;
    static_for<unrolled>([&](auto chunk) {
      take<chunk.value>(products, sums);
      finish_chunk(common, chunk, products, inputs, of_rows);
    });
    // A long function runs in a rolled loop, which compiles quickly and stays in the instruction
    // cache. Each chunk is first copied into the same registers. The unrolled chunks before the
    // loop have freed theirs, for the function's temporaries.
    if constexpr (unrolled < chunks) {
      take<unrolled>(products, sums);
      CK_NO_UNROLL
      for (int chunk = unrolled;;) {
        finish_chunk(common, chunk, products, inputs, of_rows);
        if (++chunk == chunks) break;
        take_by_search<min(unrolled + 1, chunks - 1), chunks>(products, sums, chunk);
      }
    }
    if constexpr (Common::template reduces<Over::rows>) write_column_totals(common);
    write_row_totals(common, of_rows);
  }

  // Shared memory must outlive the stores that read it.
  CK_DEVICE void drain() const { tma_store_wait_read<0>(); }

 private:
  const Problem& problem;
  Slots slots;
  Barrier filled;
  int warp;
  Part tile;
  MovedRows<Layout::slabs, columns> moved_rows;
  u32 finished = 0;  // chunks, over all tiles

  CK_DEVICE u32 fetched() const { return finished / repeats; }

  template <int chunk>
  static CK_DEVICE void take(Products& products, const typename Layout::Sums& sums) {
    // A lane holds two adjacent columns of every eight, so the planner allows only the partners
    // that are in the same lane.
    const auto fill = [&](auto& values, int which, auto source_column) {
      CK_UNROLL
      for (int i = 0; i < columns / 2; ++i) {
        const int column = source_column(Part::column_in_tile(chunk) + i / 4 * 8 + i % 2);
        const int first = (which * Problem::tile_n + column / 8 * 8) / 2;
        values.pairs[i / 2][i % 2] = sums[Part::slab_of(chunk)][first + (i & 2) + column % 2];
      }
    };
    CK_UNROLL
    for (int which = 0; which < Problem::accumulators; ++which) {
      fill(products[which], which, [](int own) { return own; });
    }
    static_for<Common::partner_count>([&](auto i) {
      using Other = typename Common::template PartnerAt<i.value>;
      fill(products[Problem::accumulators + i], Other::which,
           [](int own) { return Other::column(own); });
    });
  }

  // Registers have no run-time index, so branches choose the ones to copy.
  template <int first, int end>
  static CK_DEVICE void take_by_search(Products& products, const typename Layout::Sums& sums,
                                       int chunk) {
    if constexpr (end - first == 1) {
      take<first>(products, sums);
      keep_branch();
    } else if (constexpr int middle = (first + end) / 2; chunk < middle) {
      take_by_search<first, middle>(products, sums, chunk);
    } else {
      take_by_search<middle, end>(products, sums, chunk);
    }
  }

  template <class Operand>
  CK_DEVICE void prefetch_vector(const Operand& operand) const {
    if constexpr (!Operand::per_row || !Operand::per_column) {
      const int lane = lane_index();
      const int row = tile.first_row(lane / chunk_rows * repeats) + lane % chunk_rows;
      const int column = tile.column + lane * (Problem::tile_n / wave_size);
      prefetch_l1(operand.address(
          operand.index(min(row, int(problem.m) - 1), min(column, int(problem.n) - 1))));
    }
  }

  // One lane calls this, or all of them where rows are moved.
  CK_DEVICE void load_chunk(int chunk, u32 turn) const {
    if constexpr (moves_rows<Problem>) {
      static_for<operand_count>([&](auto i) {
        if constexpr (Slots::copies_operand(i.value)) {
          moved_rows.fetch(slots.template operand_slot<i.value>(turn),
                           problem.operand(i, tile.batch), Part::slab_of(chunk),
                           tile.first_column(chunk), problem.n);
        }
      });
      filled[turn % Problem::operand_slots].arrive_after_copies();
    } else {
      load_boxes(chunk, turn);
    }
  }

  CK_DEVICE void load_boxes(int chunk, u32 turn) const {
    const auto for_each_box = [&](auto body) {
      static_for<operand_count>([&](auto i) {
        if constexpr (Slots::copies_operand(i.value)) {
          if (tile.template is_inside<typename Common::template OperandAt<i.value>>(chunk)) body(i);
        }
      });
    };
    int expected = 0;
    for_each_box([&](auto i) {
      expected += Slots::template box_bytes<typename Common::template OperandAt<i.value>>;
    });
    const Barrier arrived = filled[turn % Problem::operand_slots];
    arrived.arrive_expecting(expected);
    for_each_box([&](auto i) {
      const int matrix = problem.operand_matrix(i, tile.batch, tile.split);
      tma_load(shared_address(slots.template operand_slot<i.value>(turn)), problem.operand_map(i),
               tile.template origin<typename Common::template OperandAt<i.value>>(chunk, matrix),
               arrived);
    });
  }

  CK_DEVICE void finish_chunk(const Common& common, int chunk, const Products& products,
                              Inputs& inputs, RowReducers& of_rows) {
    read_inputs(inputs, common, chunk);
    Outputs outputs = {};
    const auto compute = [&](int width) {
      outputs = apply(common, chunk, products, inputs);
      Common::template for_each_result<Over::columns>([&](auto i) {
        CK_UNROLL
        for (int own = 0; own < 2 * Layout::slabs; ++own) {
          if (own / 2 != Part::slab_of(chunk)) continue;
          reduce_columns(get<i.value>(outputs), own % 2, width, get<i.value>(of_rows)[own]);
        }
      });
    };
    // With a branch between them, all of a row's terms would hold registers until they are reduced.
    const int width = int(problem.n) - tile.first_column(chunk);
    if (!Common::template reduces<Over::columns> || width >= columns) {
      compute(columns);
    } else if constexpr (Problem::reduces_part_of_a_chunk) {
      compute(width);
    }
    write_outputs(outputs, common, chunk);
    start_copies(chunk);
    ++finished;
  }

  // No other warp hides this one's latencies, so elements must overlap. Given a whole chunk of a
  // long function, the assembler runs out of registers and computes them one by one. So fences cut
  // the chunk into groups of eight elements.
  CK_DEVICE Outputs apply(const Common& common, int chunk, const Products& products,
                          const Inputs& inputs) const {
    Outputs outputs;
    CK_UNROLL
    for (int pair = 0; pair < columns / 4; ++pair) {
      typename Common::template Products<2> sums;
      typename Common::template Inputs<2> in;
      if (Problem::is_long_epilogue && pair % 4 == 0 && pair > 0) fence_schedule();
      CK_UNROLL
      for (int i = 0; i < Common::product_count; ++i) sums[i] = pinned(products[i].pairs[pair]);
      static_for<operand_count>(
          [&](auto i) { get<i.value>(in) = pinned(get<i.value>(inputs).pairs[pair]); });
      const auto out = common.template apply<2>(
          tile.first_row(chunk) + products[0].row(pair % 2),
          tile.first_column(chunk) + products[0].column(pair / 2), sums, in);
      static_for<result_count>(
          [&](auto i) { get<i.value>(outputs).pairs[pair] = pinned(get<i.value>(out)); });
    }
    return outputs;
  }

  // The same value, kept on its side of the fences.
  template <class T>
  static CK_DEVICE T pinned(T value) {
    if constexpr (Problem::is_long_epilogue) opaque(value);
    return value;
  }

  // What a chunk has in common with the one before stays in `inputs`: a table's values, or the
  // values of the columns where one lies above the other.
  CK_DEVICE void read_inputs(Inputs& inputs, const Common& common, int chunk) const {
    const bool repeats_tables = chunk % repeats > 0;
    static_for<operand_count>([&](auto i) {
      using Operand = typename Common::template OperandAt<i.value>;
      if constexpr (!Slots::copies_operand(i.value)) {
        if (Operand::per_row ? !repeats_tables : repeats > 1 || Part::slab_of(chunk) == 0) {
          read_by_lanes(get<i.value>(inputs), get<i.value>(common.operands), chunk);
        }
      }
    });
    if constexpr (Problem::copied_operands != 0) {
      if (repeats_tables) return;
      filled[fetched() % Problem::operand_slots].wait(fetched() / Problem::operand_slots % 2);
      static_for<operand_count>([&](auto i) {
        if constexpr (Slots::copies_operand(i.value)) {
          const u8* box = slots.template operand_slot<i.value>(fetched());
          if constexpr (Slots::template repeat_of<typename Common::template OperandAt<i.value>> ==
                        2) {
            get<i.value>(inputs).read_doubled(box);
          } else {
            get<i.value>(inputs).read(box);
          }
        }
      });
    }
  }

  // Reads pairs of one row, by their distance from `column`.
  template <class Operand>
  static CK_DEVICE auto pair_reader(const Operand& operand, int row, int column) {
    if constexpr (is_mapped<Operand>) {
      return [=, line = operand.at_row(row)](int distance, int count) {
        return read_run<2>(line, row, column + distance, count);
      };
    } else {
      return [&, index = operand.index(row, column)](int distance, int count) {
        return operand.template read<2>(index + distance, count);
      };
    }
  }

  template <class T, class Operand>
  CK_DEVICE void read_by_lanes(ChunkOf<T>& values, const Operand& operand, int chunk) const {
    const int column = tile.first_column(chunk) + values.column(0);
    CK_UNROLL
    for (int h = 0; h < 2; ++h) {
      // Rows past the end repeat the last one: nothing is stored from them.
      int row = min(tile.first_row(chunk) + values.row(h), int(problem.m) - 1);
      if constexpr (moves_rows<Problem> && Operand::per_row) {
        row = max(moved_rows.stored_row(Part::slab_of(chunk), values.row(h)), 0);
      }
      const auto read_pair = pair_reader(operand, row, column);
      CK_UNROLL
      for (int j = 0; j < values.groups; ++j) {
        Vec<T, 2>& pair = values.pairs[2 * j + h];
        if (h > 0 && !Operand::per_row) {
          pair = values.pairs[2 * j];
        } else if (j > 0 && !Operand::per_column) {
          pair = values.pairs[h];
        } else {
          constexpr bool may_end = Operand::per_column && !maps_columns<Operand>;
          pair = read_pair(8 * j, may_end ? int(problem.n) - column - 8 * j : 2);
        }
      }
    }
  }

  CK_DEVICE void write_outputs(const Outputs& outputs, const Common& common, int chunk) const {
    if constexpr (Problem::staged_results != 0) {
      tma_store_wait_read<Problem::result_slots - 1>();
      sync_wave();
    }
    static_for<result_count>([&](auto i) {
      const auto& values = get<i.value>(outputs);
      using Store = typename Common::template StoreAt<i.value>;
      if constexpr (Store::reduces == Over::rows) {
        reduce_rows(values, tile.row_end - tile.first_row(chunk),
                    slots.template totals<i.value>(warp) + Part::column_in_tile(chunk),
                    Part::slab_of(chunk) > 0);
      } else if constexpr (Slots::stages_result(i.value)) {
        if (tile.template is_inside<typename Store::Matrix>(chunk)) {
          values.write(slots.template result_slot<i.value>(finished));
        }
        if constexpr (moves_rows<Problem>) {
          if (Slots::copies_result(i.value) && box_row(chunk) >= 0) return;
          sync_wave();
          moved_rows.write(slots.template result_slot<i.value>(finished),
                           get<i.value>(common.results), Part::slab_of(chunk),
                           tile.first_column(chunk), problem.n);
        } else if constexpr (!Slots::copies_result(i.value)) {
          write_by_rows<i.value>(common, chunk);
        }
      } else if constexpr (Store::reduces == Over::nothing) {
        write_by_lanes<i.value>(values, common, chunk);
      }
    });
  }

  template <int I, class T>
  CK_DEVICE void write_by_lanes(const ChunkOf<T>& values, const Common& common, int chunk) const {
    const int column = tile.first_column(chunk) + values.column(0);
    CK_UNROLL
    for (int h = 0; h < 2; ++h) {
      const int row = tile.first_row(chunk) + values.row(h);
      const int count = row < tile.row_end ? int(problem.n) - column : 0;
      CK_UNROLL
      for (int j = 0; j < values.groups; ++j) {
        common.template write_result<I>(row, i64{column} + 8 * j, values.pairs[2 * j + h],
                                        count - 8 * j);
      }
    }
  }

  template <int I>
  CK_DEVICE void write_by_rows(const Common& common, int chunk) const {
    using Store = typename Common::template StoreAt<I>;
    using T = typename Store::Element;
    constexpr int run = min(Store::Matrix::alignment, columns / wave_size);
    const auto& matrix = get<I>(common.results);
    sync_wave();
    // Eight rows span a swizzle pattern. Unrolled further, the addresses take too many registers.
    CK_NO_UNROLL
    for (int part = 0; part < chunk_rows / 8 * columns / (wave_size * run); ++part) {
      const int down = part % 2 * 8, across = (part / 2 * wave_size + lane_index()) * run;
      const int row = tile.first_row(chunk) + down, column = tile.first_column(chunk) + across;
      const int rows = column < int(problem.n) ? tile.row_end - row : 0;
      const u8* from = slots.template result_slot<I>(finished) + down * ChunkOf<T>::row_bytes;
      Vec<T, run> runs[8];
      CK_UNROLL
      for (int r = 0; r < 8; ++r) {
        const u32 offset = swizzled<ChunkOf<T>::row_bytes>(r, across * sizeof(T));
        runs[r] = load_vec<run>(reinterpret_cast<const T*>(from + offset));
      }
      T* to = matrix.address(matrix.index(row, column));
      CK_UNROLL
      for (int r = 0; r < 8; ++r, to += matrix.row_stride) {
        if (r < rows) store_vec(to, runs[r]);
      }
    }
  }

  // Sends this chunk's results on their way, and refills its operands' slots.
  CK_DEVICE void start_copies(int chunk) const {
    if constexpr (Problem::copied_operands != 0 || Problem::copied_results != 0) {
      constexpr bool uses_tma = !moves_rows<Problem> || Problem::copied_results != 0;
      if constexpr (uses_tma) fence_async_proxy();
      sync_wave();
      const int row = box_row(chunk);
      if (!moves_rows<Problem> && !elect_lane()) return;
      if constexpr (Problem::copied_operands != 0) {
        const int later = chunk + Problem::operand_slots * repeats;
        if (chunk % repeats == 0 && later < chunks) load_chunk(later, fetched());
      }
      if (!uses_tma || (moves_rows<Problem> && !elect_lane())) return;
      static_for<result_count>([&](auto i) {
        using Matrix = typename Common::template StoreAt<i.value>::Matrix;
        if constexpr (Slots::copies_result(i.value)) {
          if (!tile.template is_inside<Matrix>(chunk) || row < 0) return;
          const int matrix = problem.result_matrix(i, tile.batch, tile.split);
          BoxOrigin at = tile.template result_origin<Matrix>(chunk, matrix);
          if constexpr (moves_rows<Problem>) at.row = row;
          tma_store(problem.result_map(i), at,
                    shared_address(slots.template result_slot<i.value>(finished)));
        }
      });
      tma_store_commit();
    }
  }

  // As `MovedRows::box_row`, and 0 where every chunk is a box. The whole warp calls it.
  CK_DEVICE int box_row(int chunk) const {
    if constexpr (moves_rows<Problem>) return moved_rows.box_row(Part::slab_of(chunk));
    return 0;
  }

  // Merges the four warps' totals, in a fixed order, into the warpgroup's row of partial results.
  CK_DEVICE void write_column_totals(const Common& common) const {
    const int group = warp / warpgroup_warps, first = group * warpgroup_warps;
    const int row = tile.row - (warp - first) * chunk_rows;
    // With groups, every tile of the schedule has its partial results, even if it has no rows.
    constexpr bool is_ragged = ragged_axis<Problem> == Ragged::m;
    const int part = is_ragged ? tile.row_tile * Layout::team + group % Layout::team
                               : row / (Layout::slabs * wgmma_rows);
    const int count =
        is_ragged || row < tile.row_end ? min(Problem::tile_n, int(problem.n) - tile.column) : 0;
    sync_warpgroup(1 + group);
    for (int column = thread_index() % warpgroup_threads; column < count;
         column += warpgroup_threads) {
      Common::template for_each_result<Over::rows>([&](auto i) {
        typename Common::template StoreAt<i.value>::Reducer total;
        CK_UNROLL
        for (int w = 0; w < warpgroup_warps; ++w) {
          total.merge(load(slots.template totals<i.value>(first + w) + column));
        }
        common.template write_partial<i.value>(part, tile.column + column, total);
      });
    }
    sync_warpgroup(1 + group);
  }

  // Merges the four lanes of each row into the tile's column of partial results.
  CK_DEVICE void write_row_totals(const Common& common, const RowReducers& of_rows) const {
    Common::template for_each_result<Over::columns>([&](auto i) {
      CK_UNROLL
      for (int own = 0; own < 2 * Layout::slabs; ++own) {
        auto total = get<i.value>(of_rows)[own];
        total.merge(shuffle_xor(total, 1));
        total.merge(shuffle_xor(total, 2));
        const int row = tile.row + own / 2 * wgmma_rows + ChunkOf<f32>::row(own % 2);
        if (lane_index() % 4 == 0 && row < tile.row_end && tile.column < int(problem.n)) {
          common.template write_partial<i.value>(row, tile.column / Problem::tile_n, total);
        }
      }
    });
  }
};

}  // namespace ck::hopper
