// The copies that single threads make to shared memory: `cp.async`, and CDNA 4's direct loads.

#pragma once

#include <cstring>
#include <vector>

#include "emulator/async_queue.h"
#include "emulator/memory.h"

namespace ck::emulator {

class Copies {
 public:
  Copies(Scheduler& scheduler, Memory& memory)
      : scheduler_(scheduler), memory_(memory), queues_(scheduler.threads()) {}

  AsyncQueue& queue() { return queues_[scheduler_.thread()]; }

  void start(void* to, const void* from) {
    constexpr int bytes = 16;
    const SharedAddress address = memory_.address_of(to);
    if (from) memory_.check(from, bytes, Access::read);
    memory_.start_write("the copy", address, bytes);
    queue().start([this, to, from, address, &clock = scheduler_.clock()] {
      from ? std::memcpy(to, from, bytes) : std::memset(to, 0, bytes);
      memory_.finish_write(address, bytes, Touch::write, clock);
    });
  }

  void end_thread() {
    if (!queue().is_idle()) scheduler_.fail("it ends before its copy: a wait is missing");
  }

 private:
  Scheduler& scheduler_;
  Memory& memory_;
  std::vector<AsyncQueue> queues_;
};

}  // namespace ck::emulator
