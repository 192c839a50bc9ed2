// Results that are put together in shared memory, so that they can leave it in aligned vectors.

#pragma once

#include "arch/device.h"

namespace ck::rearrange {

// Calls `body` for this thread's share of the indices below `count`.
template <int threads, int count, class Body>
CK_DEVICE void share_out(Body body) {
  CK_UNROLL
  for (int first = 0; first < count; first += threads) {
    const int index = first + thread_index();
    if (first + threads <= count || index < count) body(index);
  }
}

// Up to `capacity` elements that are contiguous in the result, kept at the alignment that they have
// there. Their offset in the result and their number are sums of multiples of `pitches`.
template <class Element, int capacity, int... pitches>
struct Segment {
  static constexpr int vector = 16 / sizeof(Element);
  static constexpr bool is_aligned = ((pitches % vector == 0) && ...);
  static constexpr int vectors = ceil_div(is_aligned ? capacity : capacity + vector - 1, vector);

  alignas(16) Element elements[vectors * vector];

  static CK_DEVICE int skew(i64 offset) { return is_aligned ? 0 : u32(offset) % vector; }

  // Where the first element is kept, if it belongs at `offset`.
  CK_DEVICE Element* begin(i64 offset) { return elements + skew(offset); }

  // Writes what vector `number` holds of the `length` elements.
  CK_DEVICE void write(int number, Element* result, i64 offset, int length) const {
    const int start = number * vector - skew(offset);
    if (start >= length) return;
    const Element* source = elements + number * vector;
    Element* target = result + offset + start;
    if (is_aligned || (start >= 0 && start + vector <= length)) {
      store_vec(target, load_vec<vector>(source));
    } else {
      CK_NO_UNROLL
      for (int i = max(-start, 0); i < min(length - start, +vector); ++i) {
        store(target + i, load(source + i));
      }
    }
  }
};

}  // namespace ck::rearrange
