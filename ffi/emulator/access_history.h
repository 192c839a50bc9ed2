// Who has touched 16 aligned bytes of shared memory, and which operations have yet to.

#pragma once

#include <cstdint>
#include <vector>

#include "emulator/clock.h"

namespace ck::emulator {

// TMA and `wgmma` go through the *async proxy*, which sees plain stores only after a fence.
enum class Touch : std::uint8_t { read, write, async_read, async_write };

class AccessHistory {
 public:
  static constexpr int bytes = 16;
  using Mask = std::uint16_t;  // a bit for each byte

  Mask in_flight = 0;     // what a copy has yet to write
  int pending_reads = 0;  // of `wgmma` and of TMA's stores

  void clear() {
    in_flight = pending_reads = 0;
    records_.clear();
  }

  // What is wrong with such an access by the owner of `clock`, or null.
  const char* find_problem(Mask mask, Touch touch, const Clock& clock) const {
    if (in_flight & mask) return "meets a copy in flight: a wait is missing";
    if (writes(touch) && pending_reads > 0) {
      return "changes what wgmma or a TMA store has yet to read: a wait is missing";
    }
    for (const Record& record : records_) {
      if (!(record.mask & mask) || !(writes(touch) || writes(record.touch))) continue;
      if (record.time > clock.seen(record.agent)) {
        return record.touch == Touch::async_write
                   ? "races with a copy: a wait at its mbarrier is missing"
                   : "races with another wave's access: a barrier is missing";
      }
      if (touch == Touch::async_read && record.touch == Touch::write &&
          record.time > clock.fenced(record.agent)) {
        return "may not see a plain store: a proxy fence is missing";
      }
    }
    return nullptr;
  }

  // A write stands for all accesses before it, and a read for its own agent's reads.
  void record(Mask mask, Touch touch, const Clock& clock) {
    const Record latest{clock.now(), std::uint16_t(clock.agent()), mask, touch};
    std::size_t kept = 0;
    bool is_merged = false;
    for (Record record : records_) {
      const bool is_own = record.agent == latest.agent;
      if (is_own && record.time == latest.time && record.touch == touch) {
        record.mask |= mask;
        is_merged = true;
      } else if (writes(touch) || (is_own && !writes(record.touch))) {
        record.mask &= ~mask;
      }
      if (record.mask) records_[kept++] = record;
    }
    records_.resize(kept);
    if (!is_merged) records_.push_back(latest);
  }

 private:
  struct Record {
    std::uint32_t time;
    std::uint16_t agent;
    Mask mask;
    Touch touch;
  };

  static bool writes(Touch touch) { return touch == Touch::write || touch == Touch::async_write; }

  std::vector<Record> records_;
};

}  // namespace ck::emulator
