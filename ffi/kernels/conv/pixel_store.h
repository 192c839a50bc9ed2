// Runs the epilogue for a thread that keeps to one run of channels, at any pixels. A tile of an
// image is no range of the result's rows, as `kernels/gemm/tile_store.h` needs it to be.

#pragma once

#include "kernels/gemm/epilogue.h"

namespace ck::conv {

template <class Problem, int run>
class PixelStore {
  using Epilogue = ck::Epilogue<Problem>;

 public:
  using Sums = Vec<typename Problem::Accumulator, run>;
  using Inputs = typename Epilogue::template Inputs<run>;

  // `count` of the run's channels exist.
  CK_DEVICE PixelStore(const Problem& problem, i64 batch, int channel, int count)
      : epilogue_(problem, batch), channel_(channel), count_(count) {
    static_for<Epilogue::operand_count>([&](auto i) {
      if constexpr (!Epilogue::template OperandAt<i.value>::per_row) {
        get<i.value>(by_channel_) =
            read_run<run>(get<i.value>(epilogue_.operands), 0, channel, count);
      }
    });
  }

  // Apart from `finish`, so that the caller can wait for memory while it does other work.
  CK_DEVICE Inputs read(i64 pixel, bool exists) const {
    Inputs inputs = by_channel_;
    static_for<Epilogue::operand_count>([&](auto i) {
      if constexpr (Epilogue::template OperandAt<i.value>::per_row) {
        const auto& operand = get<i.value>(epilogue_.operands);
        get<i.value>(inputs) = read_run<run>(operand, pixel, channel_, exists ? count_ : 0);
      }
    });
    return inputs;
  }

  CK_DEVICE void finish(i64 pixel, const Sums& sums, const Inputs& inputs) {
    const auto outputs = epilogue_.template apply<run>(pixel, channel_, {{sums}}, inputs);
    epilogue_.template write<run>(pixel, channel_, outputs, count_);
    Epilogue::template for_each_result<Over::rows>(
        [&](auto i) { add_each(get<i.value>(totals_), get<i.value>(outputs)); });
  }

  // Stores this thread's reductions over pixels, as row `part` of the partial results.
  CK_DEVICE void finish_reductions(i64 part) const {
    Epilogue::template for_each_result<Over::rows>([&](auto i) {
      const auto results = results_of(get<i.value>(totals_));
      epilogue_.template write_result<i.value>(part, channel_, results, count_);
    });
  }

 private:
  const Epilogue epilogue_;
  const int channel_, count_;
  Inputs by_channel_ = {};  // the operands that are the same at every pixel, such as a bias
  typename Epilogue::template Reducers<run> totals_ = {};
};

}  // namespace ck::conv
