// Turns the sums of a product whose factors were swapped into the layout that the epilogue takes.
//
// They pass through shared memory a part at a time: eight rows for each warp that finishes them, in
// every other column. So a lane gives up as many registers in a round as it fills. Where the
// warpgroups have split K, a lane adds their parts as it reads.

#pragma once

#include "kernels/gemm/hopper/dequantizing/weight_tile.h"
#include "kernels/gemm/hopper/sums.h"

namespace ck::hopper {

template <class Problem>
class Transposer {
  using Layout = TileSums<Problem>;
  using Weights = WeightTile<Problem>;

  static constexpr int warps = Layout::team * warpgroup_warps;  // that receive
  static constexpr int pitch = Weights::width / 2, part_size = warps * 8 * pitch;

 public:
  static constexpr int bytes = Problem::k_parts * part_size * sizeof(f32);

  // For each slab of weights, their products with the rows of the tile.
  using Swapped = f32[Weights::slabs][Problem::multiplied_rows / 2];

  // All consumers call this. `warp` counts their warps.
  static CK_DEVICE void transpose(typename Layout::Sums& sums, const Swapped& swapped, u8* memory,
                                  int warp) {
    f32* buffer = reinterpret_cast<f32*>(memory);
    static_for<4 * Layout::slabs>([&](auto round) {
      constexpr int slab = round.value / 4, half = round.value / 2 % 2, side = round.value % 2;
      send<slab, half, side>(buffer + u32(warp) / Weights::warps * part_size, swapped,
                             u32(warp) % Weights::warps);
      sync_consumers();
      if (warps == Problem::consumers * warpgroup_warps || warp < warps) {
        const f32* own = buffer + warp * 8 * pitch;
        CK_UNROLL
        for (int j = 0; j < pitch / 4; ++j) {
          const u32 at = place(lane_index() / 4, 4 * j % 32 + lane_index() % 4) + 4 * j / 32 * 32;
          f32& sum = sums[slab][4 * j + 2 * half + side];
          sum = load(own + at);
          CK_UNROLL
          for (int part = 1; part < Problem::k_parts; ++part) {
            sum += load(own + part * part_size + at);
          }
        }
      }
      sync_consumers();
    });
  }

 private:
  static CK_DEVICE void sync_consumers() {
    sync_named_barrier<Problem::consumers * warpgroup_threads>(1 + Problem::consumers);
  }

  // Within one warp's eight rows. A reader's lanes take 4 neighbours in all of them, and a writer's
  // take 8, or every other one of 16, in every other row. This gives each lane a bank of its own.
  static CK_DEVICE u32 place(u32 row, u32 column) {
    return row * pitch + (column ^ (row << 2 | row / 2 % 2));
  }

  template <int slab, int half, int side>
  static CK_DEVICE void send(f32* buffer, const Swapped& swapped, int warp) {
    CK_UNROLL
    for (int to = 0; to < warps; ++to) {
      const int first_row = (to / warpgroup_warps * Layout::slabs + slab) * wgmma_rows +
                            to % warpgroup_warps * 16 + half * 8;
      CK_UNROLL
      for (int i = 0; i < 2 * Weights::slabs; ++i) {
        const u32 at = place(lane_index() % 4 * 2 + i % 2, Weights::column(warp, i / 2) / 2);
        const bool exists = first_row < Problem::multiplied_rows;
        store(buffer + to * 8 * pitch + at,
              exists ? swapped[i / 2][first_row / 2 + 2 * side + i % 2] : 0);
      }
    }
  }
};

}  // namespace ck::hopper
