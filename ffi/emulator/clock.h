// A vector clock. It tells whether one access happens before another under every schedule, and not
// only under the one that the emulator took.
//
// Each wave and each mbarrier is an *agent*, and counts its own time. Synchronization passes on how
// far an agent has seen the others get.

#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace ck::emulator {

class Clock {
 public:
  Clock() = default;  // of no agent: it only carries what others have seen
  explicit Clock(int agent) : agent_(agent), times_(agent + 1) { tick(); }

  int agent() const { return agent_; }
  std::uint32_t now() const { return times_[agent_].seen; }
  std::uint32_t seen(std::size_t agent) const { return of(agent).seen; }

  // How much of that has also passed a proxy fence.
  std::uint32_t fenced(std::size_t agent) const { return of(agent).fenced; }

  void acquire(const Clock& other) {
    if (times_.size() < other.times_.size()) times_.resize(other.times_.size());
    for (std::size_t i = 0; i < other.times_.size(); ++i) {
      times_[i].seen = std::max(times_[i].seen, other.times_[i].seen);
      times_[i].fenced = std::max(times_[i].fenced, other.times_[i].fenced);
    }
  }

  void release_to(Clock& other) {
    other.acquire(*this);
    tick();
  }

  void fence() {
    for (Times& times : times_) times.fenced = times.seen;
    tick();
  }

 private:
  struct Times {
    std::uint32_t seen, fenced;
  };

  Times of(std::size_t agent) const { return agent < times_.size() ? times_[agent] : Times{}; }
  void tick() { ++times_[agent_].seen; }

  int agent_ = 0;
  std::vector<Times> times_;
};

}  // namespace ck::emulator
