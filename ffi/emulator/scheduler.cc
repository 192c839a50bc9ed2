#include "emulator/scheduler.h"

#include <algorithm>
#include <cstring>

namespace ck::emulator {
namespace {

// Stacks are kept from launch to launch, since mapping them takes longer than most kernels.
std::deque<Fiber>& fibers_of_this_thread(int count) {
  thread_local std::deque<Fiber> fibers;
  for (int i = fibers.size(); i < count; ++i) fibers.emplace_back(i);
  return fibers;
}

}  // namespace

Scheduler::Scheduler(HopperMachine& machine, const Launch& launch, int wave_size)
    : machine_(machine),
      launch_(launch),
      block_waves_((launch.block + wave_size - 1) / wave_size),
      threads_(launch.cluster * launch.block),
      waves_(launch.cluster * block_waves_),
      deposits_(new Deposits[waves_.size()]),
      fibers_(fibers_of_this_thread(threads_.size())) {
  for (int i = 0; i < waves(); ++i) {
    Wave& wave = waves_[i];
    wave.rank = i / block_waves_;
    wave.first = wave.rank * launch.block + i % block_waves_ * wave_size;
    wave.end = std::min<int>(wave.first + wave_size, (wave.rank + 1) * launch.block);
    for (int thread = wave.first; thread < wave.end; ++thread) threads_[thread].wave = i;
  }
}

void Scheduler::run_cluster(const std::function<void()>& body) {
  body_ = &body;
  first_block_ = machine_.block[0];
  blocks_.assign(blocks(), {block_waves_, {}});
  cluster_barrier_ = {0, threads(), threads(), {}, {}};
  for (int i = 0; i < threads(); ++i) {
    fibers_[i].restart(run_thread, this);
    threads_[i].cluster_arrivals = 0;
  }
  for (int i = 0; i < waves(); ++i) {
    waves_[i].clock = Clock(i);
    unpark(waves_[i]);
  }
  do {
    has_progressed_ = false;
    for (Wave& wave : waves_) {
      if (!wave.is_parked) run_wave(wave);
      if (fault_) return;
    }
  } while (has_progressed_);
  if (cluster_barrier_.live_threads > 0) report_deadlock();
}

void Scheduler::run_thread(void* scheduler) {
  auto& self = *static_cast<Scheduler*>(scheduler);
  (*self.body_)();
  // As on a GPU, a barrier does not wait for threads that have ended.
  ClusterBarrier& barrier = self.cluster_barrier_;
  --barrier.live_threads;
  if (self.threads_[self.running_].cluster_arrivals <= barrier.phase) self.count_in_cluster();
  self.stop_at({Stop::end});
}

void Scheduler::run_wave(Wave& wave) {
  while (!wave.is_parked) {
    bool waits = false;
    for (int thread = wave.first; thread < wave.end; ++thread) {
      const Stop& stop = threads_[thread].stop;
      if (stop.kind != Stop::ready && stop.kind != Stop::wait) continue;
      has_progressed_ |= stop.kind == Stop::ready;
      select(thread);
      fibers_[thread].resume();
      if (fault_) return;
      waits |= stop.kind == Stop::wait;
    }
    if (waits) return;

    const Stop stop = threads_[wave.first].stop;
    for (int thread = wave.first; thread < wave.end; ++thread) {
      if (threads_[thread].stop != stop) {
        select(thread);
        return report(text("its wave has diverged: it ", describe(thread), ", while thread ",
                           wave.first % launch_.block, " ", describe(wave.first)));
      }
    }
    if (stop.kind == Stop::end) return retire(wave);
    if (stop.kind == Stop::barrier) return arrive(wave, stop);
    if (stop.kind == Stop::arrival) arrive(wave, stop);
    wave.exchanges += stop.kind == Stop::exchange;
    unpark(wave);
  }
}

void Scheduler::select(int thread) {
  running_ = thread;
  machine_.rank = waves_[wave()].rank;
  machine_.thread = thread - machine_.rank * launch_.block;
  machine_.block[0] = first_block_ + machine_.rank;
}

void Scheduler::stop_at(Stop stop) {
  threads_[running_].stop = stop;
  fibers_[running_].suspend();
}

const void* Scheduler::exchange(const void* deposit, int bytes) {
  const Wave& own = waves_[wave()];
  std::byte* deposits = deposits_[wave()].sets[own.exchanges % 2];
  std::memcpy(deposits + (running_ - own.first) * bytes, deposit, bytes);
  stop_at({Stop::exchange, bytes});
  return deposits;
}

void Scheduler::named_barrier(int name, int threads, bool waits) {
  if (name < 1 || name >= barrier_names) fail("its barrier's name, ", name, ", is not 1 to 15");
  stop_at({waits ? Stop::barrier : Stop::arrival, threads, name});
}

void Scheduler::arrive(Wave& wave, Stop stop) {
  Block& block = blocks_[wave.rank];
  Barrier& barrier = block.barriers[stop.name];
  wave.clock.release_to(barrier.clock);
  wave.is_parked = stop.kind == Stop::barrier;
  if (wave.is_parked) barrier.waiting.push_back(&wave);
  const int expected = stop.name == 0 ? block.live_waves : stop.detail / (wave.end - wave.first);
  if (++barrier.arrived_waves == expected) open(barrier);
}

void Scheduler::retire(Wave& wave) {
  Block& block = blocks_[wave.rank];
  Barrier& barrier = block.barriers[0];
  wave.clock.release_to(barrier.clock);
  wave.is_parked = true;
  if (--block.live_waves == barrier.arrived_waves) open(barrier);
}

void Scheduler::open(Barrier& barrier) {
  for (Wave* wave : barrier.waiting) {
    wave->clock.acquire(barrier.clock);
    unpark(*wave);
  }
  barrier.waiting.clear();
  barrier.arrived_waves = 0;
}

void Scheduler::unpark(Wave& wave) {
  wave.is_parked = false;
  for (int thread = wave.first; thread < wave.end; ++thread) threads_[thread].stop = {Stop::ready};
}

void Scheduler::arrive_in_cluster() {
  if (threads_[running_].cluster_arrivals++ > cluster_barrier_.phase) {
    fail("it arrives twice at the cluster's barrier");
  }
  clock().release_to(cluster_barrier_.arriving);
  count_in_cluster();
}

void Scheduler::count_in_cluster() {
  ClusterBarrier& barrier = cluster_barrier_;
  if (--barrier.missing > 0) return;
  ++barrier.phase;
  barrier.missing = barrier.live_threads;
  barrier.released = barrier.arriving;
}

void Scheduler::await_cluster() {
  const int arrivals = threads_[running_].cluster_arrivals;
  if (arrivals == 0) fail("it waits at the cluster's barrier, and has not arrived there");
  wait_until([&] { return cluster_barrier_.phase >= arrivals; },
             [] { return "the cluster's barrier"; });
  clock().acquire(cluster_barrier_.released);
}

std::string Scheduler::describe(int thread) const {
  const auto [kind, detail, name] = threads_[thread].stop;
  if (kind == Stop::end) return "has returned";
  if (kind == Stop::wait) return "waits for " + threads_[thread].describe_wait();
  if (kind == Stop::exchange) return text("waits in a cross-lane operation on ", detail, " bytes");
  if (name == 0) return text("waits at the barrier of line ", detail);
  return text("waits at barrier ", name, ", which is for ", detail, " threads");
}

void Scheduler::report(const std::string& what) {
  const auto [x, y, z] = machine_.block;
  fault_ = text("Emulated kernel ", launch_.name, ", block (", x, ", ", y, ", ", z, "), thread ",
                machine_.thread, ": ", what, ".");
}

// Neighbouring threads that wait for the same share a line.
void Scheduler::report_deadlock() {
  fault_ = text("Emulated kernel ", launch_.name, " is in a deadlock.");
  const int block = launch_.block;
  for (int first = 0, end; first < threads(); first = end) {
    const std::string state = describe(first);
    for (end = first + 1; end % block != 0 && describe(end) == state;) ++end;
    if (threads_[first].stop.kind == Stop::end) continue;
    *fault_ += text("\n  Block (", first_block_ + first / block, ", ", machine_.block[1], ", ",
                    machine_.block[2], "), thread ", first % block,
                    end - first > 1 ? text(" to ", (end - 1) % block) : "", ": ", state, ".");
  }
}

}  // namespace ck::emulator
