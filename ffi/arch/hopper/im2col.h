// TMA's im2col mode: a box has a row for each of some consecutive windows, which may pass from one
// row of an image to the next, and on to the next image. Pixels in the padding read as zeros.

#pragma once

#include "arch/hopper/tma.h"

namespace ck::hopper {

// Where such a box begins. The width is the last axis.
template <int rank>
struct WindowsOrigin {
  int channel, image;
  int corner[rank];  // of the first window
  u16 tap[rank];     // the distance from each window's corner to the pixel that is read
};

#if defined(CK_EMULATED)

template <bool Multicast, int rank>
void tma_load_im2col(SharedAddress to, const TensorMap& map, const WindowsOrigin<rank>& at,
                     Barrier arrived, u16 ranks) {
  emulator::Box box{&map, rank + 2, {at.channel}, true};
  for (int i = 0; i < rank; ++i) {
    box.origin[i + 1] = at.corner[rank - 1 - i];
    box.taps[i] = at.tap[rank - 1 - i];
  }
  box.origin[rank + 1] = at.image;
  start_load<Multicast>(to, box, arrived, ranks);
}

#else

// clang-format off
#define CK_IM2COL(dimensions, coordinates, option, tail)                                         \
  asm volatile("cp.async.bulk.tensor." dimensions ".shared::cluster.global.im2col"               \
               ".mbarrier::complete_tx::bytes" option " [%0], [%1, {%4, " coordinates tail ";"   \
               ::"r"(to), "l"(&map), "r"(arrived.address), "h"(ranks), "r"(at.channel),          \
               "r"(at.image), "r"(at.corner[x]), "r"(at.corner[y]), "r"(at.corner[0]),           \
               "h"(at.tap[x]), "h"(at.tap[y]), "h"(at.tap[0]) : "memory")

#define CK_IM2COL_OF_RANK(n, dimensions, coordinates)                                            \
  if constexpr (rank == n && Multicast)                                                          \
    CK_IM2COL(dimensions, coordinates, ".multicast::cluster", ", %3");                           \
  if constexpr (rank == n && !Multicast) CK_IM2COL(dimensions, coordinates, "", "");
// clang-format on

// The other arguments are those of `tma_load`.
template <bool Multicast, int rank>
CK_DEVICE void tma_load_im2col(SharedAddress to, const TensorMap& map,
                               const WindowsOrigin<rank>& at, Barrier arrived, u16 ranks) {
  constexpr int x = rank - 1, y = max(rank - 2, 0);
  CK_IM2COL_OF_RANK(1, "3d", "%6, %5}], [%2], {%9}")
  CK_IM2COL_OF_RANK(2, "4d", "%6, %7, %5}], [%2], {%9, %10}")
  CK_IM2COL_OF_RANK(3, "5d", "%6, %7, %8, %5}], [%2], {%9, %10, %11}")
}

#endif

}  // namespace ck::hopper
