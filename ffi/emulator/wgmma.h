// Hopper's `wgmma`. A product reads its operands only when it is waited for. Until then its sums'
// registers hold 0xFF bytes, and neither they nor its operands may change.
//
// Each warp computes its own 16 rows. Sums are float32 or int32, also where the chip keeps fewer
// bits, as it does for fp8.

#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "emulator/async_queue.h"
#include "emulator/memory.h"

namespace ck::emulator {

class Wgmma final : public WgmmaUnit {
 public:
  Wgmma(Scheduler& scheduler, Memory& memory) : scheduler_(scheduler), memory_(memory) {}

  void start_cluster() { warps_.assign(scheduler_.waves(), {}); }

  void fence() override { warp().is_fenced = true; }
  void start(const Product* of_lanes) override;
  void commit() override;
  void await(int pending) override;
  void discard_group() override { warp().discards = true; }

  void end_thread();

 private:
  static constexpr int lanes = 32;
  using Signature = std::array<std::uint64_t, 3>;  // the descriptors and the width

  struct Instruction {
    std::array<Product, lanes> of_lanes;
    std::array<std::array<unsigned, 4>, lanes> a_registers;  // as they were at the start
    std::vector<SharedAddress> a_chunks, b_chunks;
    bool is_discarded;
  };

  // The values of registers that products under way will write.
  struct Sums {
    int products;
    std::vector<std::uint32_t> words;  // lane by lane
  };

  struct Warp {
    AsyncQueue queue;
    std::map<const void*, Sums> sums;  // by the first lane's registers
    bool is_fenced, discards;
    std::size_t started;
    std::vector<Signature> of_warpgroup;  // in its first warp: all that any of the four has started
  };

  Warp& warp() { return warps_[scheduler_.wave()]; }
  void check_agreement(const Product* of_lanes);
  std::vector<SharedAddress> start_reads(const Factor& factor, int first_line, int lines);
  std::vector<float> read(const Factor& factor, const std::vector<SharedAddress>& chunks);
  std::vector<float> read_registers(const Instruction& instruction) const;
  void take_sums(const Product* of_lanes);
  void multiply(const Instruction& instruction, Sums& sums);
  void finish(const Instruction& instruction);

  Scheduler& scheduler_;
  Memory& memory_;
  std::vector<Warp> warps_;
};

}  // namespace ck::emulator
