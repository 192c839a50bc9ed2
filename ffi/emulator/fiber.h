// Cooperative threads. A switch is a dozen instructions, where swapcontext makes a system call.

#pragma once

#include <cstddef>

namespace ck::emulator {

class Fiber {
 public:
  // `colour` staggers the stacks, whose tops would otherwise compete for the same cache sets.
  explicit Fiber(int colour);
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Drops whatever the fiber was doing. The next `resume` calls `entry`, which must not return.
  void restart(void (*entry)(void*), void* argument);

  // Runs the fiber until it calls `suspend`.
  void resume();
  void suspend();

  bool stack_holds(const void* address) const;

 private:
  std::byte* mapping_;
  std::byte* top_;
  void* stack_pointer_ = nullptr;
  void* caller_stack_pointer_ = nullptr;
};

}  // namespace ck::emulator
