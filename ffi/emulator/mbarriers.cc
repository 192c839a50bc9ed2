#include "emulator/mbarriers.h"

#include <array>
#include <cstring>

namespace ck::emulator {
namespace {

constexpr int barrier_bytes = 8, max_count = (1 << 20) - 1;

}  // namespace

void Mbarriers::start_cluster() {
  barriers_.clear();
  agents_ = scheduler_.waves();
}

// This counts as a write and each use as a read, so a use that may come too early is a race.
void Mbarriers::initialize(SharedAddress address, int arrivals) {
  memory_.check(memory_.pointer_to(address), barrier_bytes, Access::write);
  if (arrivals < 1 || arrivals > max_count) {
    scheduler_.fail("an mbarrier cannot count ", arrivals, " arrivals");
  }
  barriers_[address] = {arrivals, arrivals, 0, 0, Clock(agents_++), {}, {}, 0};
}

Mbarriers::Barrier& Mbarriers::find(SharedAddress address) {
  const auto found = barriers_.find(address);
  if (found == barriers_.end()) scheduler_.fail("it uses an mbarrier that is not initialized");
  memory_.check(memory_.pointer_to(address), barrier_bytes, Access::read);
  return found->second;
}

void Mbarriers::count(Barrier& barrier, int arrivals, int bytes) {
  barrier.missing_arrivals -= arrivals;
  barrier.missing_bytes -= bytes;
  if (barrier.missing_arrivals < 0) {
    scheduler_.fail("an mbarrier gets more than its ", barrier.arrivals, " arrivals in one phase");
  }
  if (barrier.missing_bytes > max_count) scheduler_.fail("an mbarrier expects too many bytes");
  if (barrier.missing_arrivals > 0 || barrier.missing_bytes != 0) return;
  ++barrier.phase;
  barrier.missing_arrivals = barrier.arrivals;
  barrier.arriving.release_to(barrier.released);
}

void Mbarriers::arrive(SharedAddress address, int rank, int expected_bytes) {
  Barrier& barrier = find(memory_.in_block(rank, address));
  scheduler_.clock().release_to(barrier.arriving);
  count(barrier, 1, -expected_bytes);
}

// The arrival comes when this thread waits for its copies, or any thread at the barrier.
void Mbarriers::arrive_after_copies(SharedAddress address) {
  Barrier& barrier = find(address);
  AsyncQueue& queue = copies_.queue();
  const std::size_t end = queue.start([this, &barrier, &clock = scheduler_.clock()] {
    clock.release_to(barrier.arriving);
    count(barrier, 1, 0);
  });
  barrier.under_way.push_back([&queue, end] { queue.finish_until(end); });
}

void Mbarriers::wait(SharedAddress address, int parity) {
  Barrier& barrier = find(address);
  if (parity != 0 && parity != 1) scheduler_.fail("it waits for the parity ", parity);
  const auto is_over = [&] {
    for (; barrier.phase % 2 == parity && !barrier.under_way.empty();
         barrier.under_way.pop_front()) {
      barrier.under_way.front()();
      scheduler_.note_progress();
    }
    return barrier.phase % 2 != parity;
  };
  scheduler_.wait_until(is_over, [&] {
    return text("phase ", barrier.phase, " of the mbarrier at ",
                memory_.locate(memory_.pointer_to(address)), ", which lacks ",
                barrier.missing_arrivals, " of ", barrier.arrivals, " arrivals and ",
                barrier.missing_bytes, " bytes");
  });
  scheduler_.clock().acquire(barrier.released);
}

void Mbarriers::send(SharedAddress to, int rank, const void* from, int bytes,
                     SharedAddress barrier) {
  to = memory_.in_block(rank, to);
  barrier = memory_.in_block(rank, barrier);
  std::array<std::byte, 16> message;
  std::memcpy(message.data(), from, bytes);
  memory_.start_write("the remote store", to, bytes);
  start_transaction(barrier, bytes, [=](const Clock& clock) {
    std::memcpy(memory_.pointer_to(to), message.data(), bytes);
    memory_.finish_write(to, bytes, Touch::async_write, clock);
  });
  scheduler_.clock().release_to(find(barrier).arriving);
}

void Mbarriers::start_transaction(SharedAddress address, int bytes,
                                  std::function<void(const Clock&)> land) {
  Barrier& barrier = find(address);
  ++barrier.transactions;
  barrier.under_way.push_back([this, &barrier, bytes, land = std::move(land)] {
    land(barrier.arriving);
    --barrier.transactions;
    count(barrier, 0, bytes);
  });
}

void Mbarriers::end_cluster() {
  for (const auto& [address, barrier] : barriers_) {
    if (barrier.transactions == 0) continue;
    scheduler_.fail("a block ends before a copy to it: a wait is missing at the mbarrier at ",
                    memory_.locate(memory_.pointer_to(address)));
  }
}

}  // namespace ck::emulator
