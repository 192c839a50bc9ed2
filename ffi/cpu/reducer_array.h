// An array of reducers that keeps each of their fields in an array of its own, so that a vector
// instruction can update neighbours with no shuffling.

#pragma once

#include "arch/types.h"

namespace ck::cpu {

template <class Reducer, int N>
class ReducerArray {
  using Field = decltype(Reducer{}.result());
  static constexpr int field_count = sizeof(Reducer) / sizeof(Field);
  static constexpr int cache_line = 64;

  struct Fields {
    Field at[field_count];
  };

 public:
  CK_DEVICE Reducer operator[](int i) const {
    Fields fields;
    static_for<field_count>([&](auto k) { fields.at[k] = fields_[k][i]; });
    return bit_cast<Reducer>(fields);
  }

  CK_DEVICE void set(int i, const Reducer& reducer) {
    const auto fields = bit_cast<Fields>(reducer);
    static_for<field_count>([&](auto k) { fields_[k][i] = fields.at[k]; });
  }

 private:
  // N is a power of two. Unpadded, all the fields of a column would compete for one cache set.
  alignas(cache_line) Field fields_[field_count][N + cache_line / sizeof(Field)];
};

template <int N>
class ReducerArray<void, N> {};

}  // namespace ck::cpu
