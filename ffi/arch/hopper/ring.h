// A ring of stages in shared memory, which a producer fills while consumers read earlier ones.

#pragma once

#include "arch/hopper/barrier.h"

namespace ck::hopper {

// A place in a ring of `Stages`, with the parity of its barriers' phase, which flips at each wrap.
template <int Stages>
struct RingPosition {
  int stage = 0, phase = 0;

  // By a `count` that divides both `Stages` and `stage`.
  CK_DEVICE void advance(int count = 1) {
    if ((stage += count) == Stages) {
      stage = 0;
      phase ^= 1;
    }
  }

  CK_DEVICE void skip(u32 count) {
    phase ^= (stage + count) / Stages % 2;
    stage = (stage + count) % Stages;
  }
};

// One thread's view of a ring whose stages TMA or other warps fill, and whole warps read in order.
template <int Stages, int StageBytes>
struct Ring {
  static constexpr int bytes = Stages * StageBytes;
  static constexpr int barriers = 2 * Stages;

  SharedAddress start;
  Barrier first_barrier;
  RingPosition<Stages> position;

  CK_DEVICE void initialize(int writers, int reading_warps) const {
    for (int stage = 0; stage < Stages; ++stage) {
      first_barrier[stage].initialize(writers);
      first_barrier[Stages + stage].initialize(reading_warps);
    }
  }

  CK_DEVICE SharedAddress stage() const { return start + position.stage * StageBytes; }
  CK_DEVICE Barrier filled() const { return first_barrier[position.stage]; }
  CK_DEVICE Barrier emptied() const { return first_barrier[Stages + position.stage]; }

  CK_DEVICE void await_emptied() const { emptied().wait(position.phase ^ 1); }
  CK_DEVICE void await_filled() const { filled().wait(position.phase); }

  // A reading warp is done with this stage, and moves on.
  CK_DEVICE void release() { release_if(true); }

  // Branch-free, so that the assembler can schedule across it.
  CK_DEVICE void release_if(bool is_done) {
    if (is_done & (lane_index() == 0)) emptied().arrive();
    RingPosition<Stages> next = position;
    next.advance();
    position = {is_done ? next.stage : position.stage, is_done ? next.phase : position.phase};
  }
};

}  // namespace ck::hopper
