// The contract between an emulated kernel's shared object and the emulator that runs it. The
// emulator includes this file too, so it depends on nothing.

#pragma once

namespace ck::emulator {

enum class Access { read, write, atomic };

constexpr int max_exchange_bytes = 256;

// A place in the shared memory of a cluster. Its upper bits are the block's rank.
using SharedAddress = unsigned;

// Hopper's barriers in shared memory. A `rank` names the counterpart in that block of the cluster.
class MbarrierUnit {
 public:
  virtual void initialize(SharedAddress barrier, int arrivals) = 0;
  virtual void arrive(SharedAddress barrier, int rank, int expected_bytes) = 0;
  virtual void arrive_after_copies(SharedAddress barrier) = 0;
  virtual void wait(SharedAddress barrier, int parity) = 0;

  // Starts a store of 4, 8 or 16 bytes, which `barrier` counts.
  virtual void send(SharedAddress to, int rank, const void* from, int bytes,
                    SharedAddress barrier) = 0;

 protected:
  ~MbarrierUnit() = default;
};

struct Box {
  const void* map;
  int axes;
  int origin[5];  // the fastest axis first
  bool is_im2col;
  int taps[3];
};

class TmaUnit {
 public:
  // Starts a load to each block whose bit is set in `ranks`.
  virtual void load(SharedAddress to, const Box& box, SharedAddress barrier, unsigned ranks) = 0;
  virtual void store(const Box& box, SharedAddress from) = 0;
  virtual void commit_stores() = 0;
  virtual void await_stores(int pending) = 0;

 protected:
  ~TmaUnit() = default;
};

struct Factor {
  void (*widen)(const void* sixteen_bytes, float* values);
  int element_bytes;
  bool is_along_k;
  unsigned long long descriptor;
  const unsigned* registers;  // a lane's four, or null if it is in shared memory
};

// One lane's operands of a `wgmma`.
struct Product {
  Factor a, b;
  void* sums;
  int columns;
  bool is_integer, adds;
};

// One lane makes each call for its whole warp.
class WgmmaUnit {
 public:
  virtual void fence() = 0;
  virtual void start(const Product* of_lanes) = 0;
  virtual void commit() = 0;
  virtual void await(int pending) = 0;

  // The products up to the next commit read nothing, and their sums become garbage.
  virtual void discard_group() = 0;

 protected:
  ~WgmmaUnit() = default;
};

// The GPU as the running thread sees it. A call that finds a fault does not return.
class Machine {
 public:
  int thread = 0;
  int block[3] = {};
  int blocks_along_x = 0;

  // Checks an access of 1, 2, 4, 8 or 16 bytes, which the caller then makes.
  virtual void check(const void* address, int bytes, Access access) = 0;

  // Waits for the whole block. A wave's lanes must all come from the same `line` of source.
  virtual void barrier(int line) = 0;

  // Deposits `bytes` bytes and waits for the whole wave. Returns all its lanes' deposits, in order,
  // which last until this thread's next exchange.
  virtual const void* exchange(const void* deposit, int bytes) = 0;

  // The block's shared memory for `key`, made on first use.
  virtual void* shared(const void* key, int bytes) = 0;

  // Starts to copy 16 bytes to shared memory, or zeros if `from` is null.
  virtual void start_direct_load(void* to, const void* from) = 0;

  // Completes all but the `pending` latest of this thread's direct loads.
  virtual void await_direct_loads(int pending) = 0;

 protected:
  ~Machine() = default;
};

// What a kernel for sm_90 is given.
class HopperMachine : public Machine {
 public:
  int rank = 0;  // of the block in its cluster
  MbarrierUnit* mbarriers = nullptr;
  TmaUnit* tma = nullptr;
  WgmmaUnit* wgmma = nullptr;

  // As direct loads, but in groups.
  virtual void start_copy(void* to, const void* from) = 0;
  virtual void close_copy_group() = 0;
  virtual void await_copy_groups(int pending) = 0;

  // The launch's dynamic segment, which must have at least so many bytes.
  virtual void* dynamic_shared(int bytes) = 0;

  virtual SharedAddress shared_address(const void* pointer) = 0;
  virtual void* shared_pointer(SharedAddress address) = 0;

  // Lets TMA and `wgmma` read the stores to shared memory that this thread has made or seen.
  virtual void fence_async_proxy() = 0;

  // A whole wave arrives at the barrier `name`, which is for so many `threads`.
  virtual void named_barrier(int name, int threads, bool waits) = 0;

  virtual void arrive_in_cluster() = 0;
  virtual void await_cluster() = 0;

 protected:
  ~HopperMachine() = default;
};

// What the shared object exports under the kernel's name.
struct Kernel {
  int wave_size;
  int max_threads;
  void (*run_thread)(Machine& machine, const void* arguments);
};

}  // namespace ck::emulator
