// Runs the threads of one cluster of blocks, each on a fiber. The lanes of a wave take turns
// between its exchanges, and a wave runs until it has to wait for another.

#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "arch/emulator_interface.h"
#include "emulator/clock.h"
#include "emulator/emulator.h"
#include "emulator/fiber.h"

namespace ck::emulator {

template <class... Parts>
[[gnu::cold]] std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

class Scheduler {
 public:
  // It keeps the indices in `machine` at those of the running thread.
  Scheduler(HopperMachine& machine, const Launch& launch, int wave_size);

  // Runs `body` in each thread of the cluster whose first block is `machine.block`.
  void run_cluster(const std::function<void()>& body);

  const std::optional<std::string>& fault() const { return fault_; }

  // Threads and waves are numbered through the whole cluster.
  int threads() const { return threads_.size(); }
  int waves() const { return waves_.size(); }
  int blocks() const { return launch_.cluster; }
  int thread() const { return running_; }
  int wave() const { return threads_[running_].wave; }
  int rank() const { return machine_.rank; }
  int wave_in_block() const { return wave() % block_waves_; }

  Clock& clock() { return clock_of(running_); }
  Clock& clock_of(int thread) { return waves_[threads_[thread].wave].clock; }
  bool has_ended(int rank) const { return blocks_[rank].live_waves == 0; }
  bool is_on_stack(const void* address) const { return fibers_[running_].stack_holds(address); }

  // The rest is for the running thread, and `Machine` describes it.
  const void* exchange(const void* deposit, int bytes);
  void barrier(int line) { stop_at({Stop::barrier, line}); }
  void named_barrier(int name, int threads, bool waits);
  void arrive_in_cluster();
  void await_cluster();

  // Lets others run until `is_over()`. In a deadlock, `describe()` says what it waits for.
  template <class IsOver, class Describe>
  void wait_until(const IsOver& is_over, const Describe& describe) {
    if (is_over()) return;
    threads_[running_].describe_wait = std::cref(describe);
    do stop_at({Stop::wait});
    while (!is_over());
    note_progress();
  }

  // For a waiting thread that has changed what others may be waiting for.
  void note_progress() { has_progressed_ = true; }

  // Ends the launch with a fault.
  template <class... Parts>
  [[noreturn, gnu::cold]] void fail(const Parts&... parts) {
    report(text(parts...));
    for (;;) fibers_[running_].suspend();
  }

 private:
  static constexpr int max_wave_size = 64, barrier_names = 16;

  // Where a thread has stopped.
  struct Stop {
    enum Kind { ready, exchange, barrier, arrival, wait, end } kind;
    int detail = 0;  // the bytes of an exchange, a block barrier's line, or a named one's threads
    int name = 0;    // of a barrier; the whole block's is 0

    bool operator!=(const Stop& other) const {
      return kind != other.kind || detail != other.detail || name != other.name;
    }
  };

  struct Thread {
    int wave;
    Stop stop;
    int cluster_arrivals;
    std::function<std::string()> describe_wait;
  };

  struct Wave {
    int rank, first, end;
    bool is_parked;  // at a barrier or at its end
    unsigned exchanges;
    Clock clock;
  };

  // Two sets, as the first lanes make their next deposits while the last still read the previous.
  struct Deposits {
    alignas(max_exchange_bytes) std::byte sets[2][max_wave_size * max_exchange_bytes];
  };

  struct Barrier {
    int arrived_waves = 0;
    std::vector<Wave*> waiting;
    Clock clock;
  };

  struct Block {
    int live_waves;
    Barrier barriers[barrier_names];
  };

  struct ClusterBarrier {
    int phase, missing, live_threads;
    Clock arriving, released;
  };

  static void run_thread(void* scheduler);
  void run_wave(Wave& wave);
  void select(int thread);
  void stop_at(Stop stop);
  void arrive(Wave& wave, Stop stop);
  void retire(Wave& wave);
  void open(Barrier& barrier);
  void unpark(Wave& wave);
  void count_in_cluster();
  std::string describe(int thread) const;
  void report(const std::string& what);
  void report_deadlock();

  HopperMachine& machine_;
  const Launch& launch_;
  const int block_waves_;
  std::vector<Thread> threads_;
  std::vector<Wave> waves_;
  std::vector<Block> blocks_;
  std::unique_ptr<Deposits[]> deposits_;
  std::deque<Fiber>& fibers_;
  ClusterBarrier cluster_barrier_{};
  const std::function<void()>* body_ = nullptr;
  int first_block_ = 0, running_ = 0;
  bool has_progressed_ = false;
  std::optional<std::string> fault_;
};

}  // namespace ck::emulator
