// Hopper's mbarriers. The bytes that one counts land only while a thread waits at it, and only as
// many as that thread needs to pass.

#pragma once

#include <deque>
#include <functional>
#include <map>

#include "emulator/copies.h"

namespace ck::emulator {

class Mbarriers final : public MbarrierUnit {
 public:
  Mbarriers(Scheduler& scheduler, Memory& memory, Copies& copies)
      : scheduler_(scheduler), memory_(memory), copies_(copies) {}

  void start_cluster();

  void initialize(SharedAddress barrier, int arrivals) override;
  void arrive(SharedAddress barrier, int rank, int expected_bytes) override;
  void arrive_after_copies(SharedAddress barrier) override;
  void wait(SharedAddress barrier, int parity) override;
  void send(SharedAddress to, int rank, const void* from, int bytes,
            SharedAddress barrier) override;

  // `land` writes so many bytes, as of the clock that it is given.
  void start_transaction(SharedAddress barrier, int bytes, std::function<void(const Clock&)> land);

  // The last thread of a cluster calls this.
  void end_cluster();

 private:
  struct Barrier {
    int arrivals, missing_arrivals, missing_bytes, phase;
    Clock arriving, released;
    std::deque<std::function<void()>> under_way;
    int transactions;  // among those
  };

  Barrier& find(SharedAddress address);
  void count(Barrier& barrier, int arrivals, int bytes);

  Scheduler& scheduler_;
  Memory& memory_;
  Copies& copies_;
  std::map<SharedAddress, Barrier> barriers_;
  int agents_ = 0;
};

}  // namespace ck::emulator
