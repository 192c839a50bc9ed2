// The asynchronous operations of one thread or warp, in order and in groups. Each takes effect as
// late as it may: only when something waits for it.

#pragma once

#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

namespace ck::emulator {

class AsyncQueue {
 public:
  // Returns a number for `finish_until`, which then includes this operation.
  std::size_t start(std::function<void()> finish) {
    operations_.push_back(std::move(finish));
    return finished_ + operations_.size();
  }

  void close_group() { group_ends_.push_back(finished_ + operations_.size()); }

  // Finishes all but the `pending` latest groups, and nothing that is in no group yet.
  void await_groups(std::size_t pending) {
    if (group_ends_.size() <= pending) return;
    finish_until(group_ends_[group_ends_.size() - pending - 1]);
    group_ends_.erase(group_ends_.begin(), group_ends_.end() - pending);
  }

  void finish_until(std::size_t end) {
    if (end <= finished_) return;
    const auto last = operations_.begin() + (end - finished_);
    for (auto finish = operations_.begin(); finish != last; ++finish) (*finish)();
    operations_.erase(operations_.begin(), last);
    finished_ = end;
  }

  bool is_idle() const { return operations_.empty(); }

 private:
  std::vector<std::function<void()>> operations_;
  std::vector<std::size_t> group_ends_;
  std::size_t finished_ = 0;
};

}  // namespace ck::emulator
