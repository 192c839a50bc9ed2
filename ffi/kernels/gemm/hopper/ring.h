// Where each step's factors lie in the ring of stages that TMA fills.
// `_plan/gemm/hopper_tiling.py` counts the same bytes.

#pragma once

#include "arch/hopper/ring.h"
#include "kernels/gemm/hopper/schedule.h"

namespace ck::hopper {

// Each stage holds one step's A, and then its B.
template <int Stages, int ABytes, int BBytes>
struct PlainRing : RingPosition<Stages> {
  static constexpr int bytes = Stages * (ABytes + BBytes), b_start = ABytes;

  CK_DEVICE bool loads_a() const { return true; }
  CK_DEVICE u32 a_offset() const { return this->stage * (ABytes + BBytes); }
  CK_DEVICE u32 b_offset() const { return a_offset(); }  // from `b_start`
};

// A convolution's `Taps` neighbouring taps share one tile of A, which has a halo: each starts
// `Shift` rows further on. The swizzle follows the address, so `wgmma` may start at any row. The
// first tap's step loads the tile. With `a_tiles` of them, it is free whenever that step's B is.
template <int Stages, int ABytes, int BBytes, int Taps, int Shift>
struct HaloRing : RingPosition<Stages> {
  static constexpr int a_tiles = ceil_div(Stages + Taps - 1, Taps);
  static constexpr int b_start = a_tiles * ABytes, bytes = b_start + Stages * BBytes;

  RingPosition<a_tiles * Taps> use;

  CK_DEVICE void advance() {
    RingPosition<Stages>::advance();
    use.advance();
  }

  CK_DEVICE void skip(u32 count) {
    RingPosition<Stages>::skip(count);
    use.skip(count);
  }

  CK_DEVICE bool loads_a() const { return u32(use.stage) % Taps == 0; }
  CK_DEVICE u32 a_offset() const {
    return u32(use.stage) / Taps * ABytes + u32(use.stage) % Taps * Shift * stage_depth_bytes;
  }
  CK_DEVICE u32 b_offset() const { return this->stage * BBytes; }
};

// The ring of a problem, and the rows of A that one load brings.
template <class Problem, class = void>
struct RingOf {
  static constexpr int a_rows = Problem::tile_m;
  template <int ABytes, int BBytes>
  using Position = PlainRing<Problem::stages, ABytes, BBytes>;
};
template <class Problem>
struct RingOf<Problem, decltype(void(Problem::sharing_taps))> {
  static constexpr int a_rows = Problem::a_box;
  template <int ABytes, int BBytes>
  using Position =
      HaloRing<Problem::stages, ABytes, BBytes, Problem::sharing_taps, Problem::tap_shift>;
};

}  // namespace ck::hopper
