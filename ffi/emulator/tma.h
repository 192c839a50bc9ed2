// Hopper's TMA. A load lands when its mbarrier is waited at, and a store reads shared memory when
// its group is waited for.

#pragma once

#include <vector>

#include "emulator/mbarriers.h"
#include "emulator/tensor_map.h"

namespace ck::emulator {

class Tma final : public TmaUnit {
 public:
  Tma(Scheduler& scheduler, Memory& memory, Mbarriers& barriers)
      : scheduler_(scheduler), memory_(memory), barriers_(barriers), stores_(scheduler.threads()) {}

  void load(SharedAddress to, const Box& box, SharedAddress barrier, unsigned ranks) override;
  void store(const Box& box, SharedAddress from) override;
  void commit_stores() override { stores().close_group(); }
  void await_stores(int pending) override { stores().await_groups(pending); }

  void end_thread();

 private:
  // 16 bytes of a box, of which the first `bytes` lie in the tensor.
  struct Chunk {
    SharedAddress shared;
    std::byte* global;
    int bytes;
  };

  AsyncQueue& stores() { return stores_[scheduler_.thread()]; }
  void check(const TensorMap& map, const Box& box, SharedAddress start) const;
  std::vector<Chunk> chunks_of(const Box& box, SharedAddress start, Access access) const;

  Scheduler& scheduler_;
  Memory& memory_;
  Mbarriers& barriers_;
  std::vector<AsyncQueue> stores_;  // of each thread
};

}  // namespace ck::emulator
