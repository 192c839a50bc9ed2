// The index maps of a convolution's factors that TMA follows, as it does `BoxMap`.
// `_plan/gemm/hopper_windows.py` generates the methods of `Problem` that give them.
//
// Where K runs over the taps, each step takes one block of a tap's channels. The taps of a
// window's row follow one another, then the blocks, and then the rows. So neighbouring steps read
// nearly the same pixels. TMA reads channels past the last as zeros, in both factors.

#pragma once

#include "arch/hopper/im2col.h"
#include "kernels/gemm/hopper/schedule.h"
#include "kernels/gemm/windows.h"

namespace ck::hopper {

constexpr int block_channels = stage_depth_bytes / 2;  // of 16 bits

template <class AnyWindows>
CK_DEVICE auto tap_of_step(const AnyWindows& windows, u32 k) {
  int step = k / block_channels;
  const int across = take_digit(step, windows.taps(AnyWindows::rank - 1));
  int column = step * block_channels;
  const int channel = take_digit(column, windows.tap_columns);
  return windows.tap(column, across, channel);
}

// How many instructions of a step may have only zeros to multiply: those after a tap's channels.
template <class Problem, class = void>
constexpr int padding_instructions = 0;
template <class Problem>
constexpr int padding_instructions<Problem, decltype(void(Problem::padding_instructions))> =
    Problem::padding_instructions;

template <class Problem>
CK_DEVICE bool ends_in_padding(const Problem& problem, const Tile& tile, int step) {
  if constexpr (padding_instructions<Problem> > 0) {
    const auto windows = problem.windows(tile.batch);
    const auto tap = tap_of_step(windows, tile.k.begin + step * tile.k.stride);
    return tap.channel + block_channels == windows.tap_columns.value;
  }
  return false;
}

// A's lines are the windows if it is `k_major`, and otherwise the taps' channels.
template <int rank, bool is_k_major>
struct WindowBoxMap {
  static constexpr bool k_major = is_k_major;

  const TensorMap& tensor;
  Windows<int, rank> windows;
  int lower_corner[rank];  // the tensor map's, which all stride phases share
  int first_image, first_channel;

  template <bool multicast>
  CK_DEVICE void copy_box(int line, int k, SharedAddress to, Barrier arrived, u16 ranks) const {
    const auto corner = windows.corner(k_major ? line : k);
    const auto tap = k_major ? tap_of_step(windows, k) : windows.tap(line);
    WindowsOrigin<rank> origin = {first_channel + tap.channel, first_image + corner.image};
    CK_UNROLL
    for (int i = 0; i < rank; ++i) {
      const int slack = -windows.axes[i].padding - lower_corner[i];
      origin.corner[i] = corner.at[i] - slack;
      origin.tap[i] = tap.at[i] + slack;
    }
    tma_load_im2col<multicast>(to, tensor, origin, arrived, ranks);
  }
};

// The kernel as a tensor of (features, channels, taps). K is the features if it is `k_major`.
template <int rank, bool is_k_major>
struct KernelBoxMap {
  static constexpr bool k_major = is_k_major;

  const TensorMap& tensor;
  Windows<int, rank> windows;
  int first_tap, first_feature;

  template <bool multicast>
  CK_DEVICE void copy_box(int line, int k, SharedAddress to, Barrier arrived, u16 ranks) const {
    const auto tap = tap_of_step(windows, k);
    const int channel = tap.channel + u32(k) % block_channels;  // a sharer starts within a step
    const BoxOrigin at = {first_feature + (k_major ? channel : line), k_major ? line : channel,
                          first_tap + tap.number};
    tma_load<multicast>(to, tensor, at, arrived, ranks);
  }
};

}  // namespace ck::hopper
