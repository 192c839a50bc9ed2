"""The device layer on a small kernel of its own, and the emulator on faults planted in it."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from support import emulate, random_array, run

from ck_jax import _backend
from ck_jax._plan.launch import Plan, Pointer, instantiate
from ck_jax._rules.operation import Operation, ResultType, Signature
from ck_jax._rules.primitives import bind

BLOCK, BLOCKS = 128, 3

# Each block reverses its values through shared memory, and adds to each the sum of its group of 32.
# The fault is a run-time argument, so that one compile serves every test.
KERNEL = """
struct Tile { i32 values[128]; };
enum { none, read_beyond, write_before, misaligned, write_operand, shared_beyond, no_barrier,
       early_overwrite, half_barrier, other_barrier, half_shuffle, no_shared_write, no_write };

static CK_DEVICE void run(const Problem& p) {
  const int t = thread_index(), i = block_index() * 128 + t;
  const bool last = i == block_count() * 128 - 1;
  Tile& tile = shared<Tile>();
  const i32 value = load(p.x + i + (p.fault == read_beyond && last));
  if (p.fault == misaligned && t == 5) load_vec<4>(p.x + i);
  if (p.fault == write_operand && t == 7) store(const_cast<i32*>(p.x) + i, 0);
  const int slot = t + (p.fault == shared_beyond);
  if (p.fault != no_shared_write || t > 0) store(tile.values + slot, value);
  if (p.fault == other_barrier && t % 2) {
    sync_block();
  } else if (p.fault != no_barrier && (p.fault != half_barrier || t < 9)) {
    sync_block();
  }
  const i32 reversed = load(tile.values + 127 - t);
  if (p.fault == early_overwrite && t == 127) store(tile.values + t, 0);
  if (p.fault == half_shuffle && t > 10) return;
  i32 sum = value;
  for (int mask = 1; mask < 32; mask *= 2) sum += shuffle_xor(sum, mask);
  if (p.fault != no_write) store(p.y + i - (p.fault == write_before), reversed + sum);
}
"""
FAULTS = KERNEL[KERNEL.index("none") : KERNEL.index(" };\n\n")].replace(",", " ").split()


@dataclass(frozen=True)
class Probe(Operation):
    fault: int
    kernel: str = KERNEL
    header: str = "arch/device.h"
    name = "elementwise"

    def signature(self, shapes, dtypes):
        return Signature(((None,),), (ResultType(shapes[0], dtypes[0], (None,)),))

    def reference(self, *operands):
        raise AssertionError("the kernel must run")

    def plans(self, operands, results, arch):
        arguments = {
            "x": Pointer(operands[0]),
            "y": Pointer(results[0], writable=True),
            "fault": self.fault,
        }
        shape = {"grid": [BLOCKS], "block": BLOCK}
        launch = instantiate(
            "probe", self.header, "Problem::run", arguments=arguments, members=self.kernel, **shape
        )
        yield Plan((launch,))


X = random_array(BLOCKS * BLOCK, "int16").astype(np.int32)
SUMS = X.reshape(-1, 32).sum(1).repeat(32)
EXPECTED = X.reshape(BLOCKS, BLOCK)[:, ::-1].ravel() + SUMS


def probe(fault):
    return lambda x: bind(Probe(FAULTS.index(fault)), x, backend=_backend.current())[0]


def test_shared_memory_and_shuffles():
    np.testing.assert_array_equal(run(probe("none"), X), EXPECTED)


def test_waves_of_32():
    with emulate("gfx1100"):
        np.testing.assert_array_equal(run(probe("none"), X), EXPECTED)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("read_beyond", r"\(2, 0, 0\), thread 127: the read of 4 bytes at 0x.*offset 1536.*bounds"),
        ("write_before", r"\(0, 0, 0\), thread 0: the write .*offset -4 of buffer 1.*bounds"),
        ("misaligned", "thread 5: the read of 16 bytes .* is misaligned"),
        ("write_operand", "thread 7: the write .* changes an operand"),
        ("shared_beyond", r"thread 127: the write .*\(shared memory\) is out of bounds"),
        ("no_barrier", "thread 64: the write .* a barrier is missing"),
        ("early_overwrite", "thread 127: the write .* a barrier is missing"),
        ("half_barrier", "thread 9: its wave has diverged"),
        ("other_barrier", "thread 1: its wave has diverged: it waits at the barrier of line"),
        ("half_shuffle", "thread 11: its wave has diverged: it has returned"),
    ],
)
def test_planted_fault_is_reported(fault, report):
    with emulate("gfx942"):
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"kernel probe, block .*{report}"):
            run(probe(fault), X)
        np.testing.assert_array_equal(run(probe("none"), X), EXPECTED)


def test_unwritten_memory_is_poisoned():
    with emulate("gfx942"):
        np.testing.assert_array_equal(run(probe("no_write"), X), -1)
        got = run(probe("no_shared_write"), X)
    np.testing.assert_array_equal(got[BLOCK - 1 :: BLOCK], SUMS[BLOCK - 1 :: BLOCK] - 1)


def test_devices_emulate_at_once(cpu_devices):
    reverse = jax.jit(probe("none"))
    pending = [reverse(jax.device_put(X + k, cpu_devices[k % 4])) for k in range(40)]
    for k, y in enumerate(pending):
        np.testing.assert_array_equal(y, EXPECTED + 33 * k)


# A block loads its values and then zeros into a first stage, and zeros into a second. Each thread
# adds a value in reverse order, two of those zeros and, if it is even, its own by a buffer load.
DIRECT_KERNEL = """
struct Stages { Vec<i32, 4> runs[2][128]; };
enum { none, short_wait, wait_after_barrier, no_last_wait, read_beyond };

static CK_DEVICE void run(const Problem& p) {
  const u32 t = thread_index();
  const i32* x = p.x + block_index() * 128;
  Stages& stages = shared<Stages>();
  const u32 offset = t < 32 || p.fault == read_beyond ? 16 * t : out_of_range;
  load_direct<true>(BufferResource(x, false), offset, stages.runs[0] + t);
  load_direct<false>(BufferResource(nullptr, true), 0, stages.runs[1] + t);
  if (p.fault == short_wait) await_direct_loads<2>();
  if (p.fault != short_wait && p.fault != wait_after_barrier) await_direct_loads<1>();
  sync_shared();
  if (p.fault == wait_after_barrier) await_direct_loads<1>();
  i32 sum = load(&stages.runs[0][0][0] + 127 - t) + load(&stages.runs[0][127 - t][0]) * (t < 96);
  if (p.fault == no_last_wait) return;
  await_direct_loads<0>();
  sum += load(&stages.runs[1][t][3]);
  sum += buffer_load<i32>(BufferResource(x, false), t % 2 ? out_of_range : 4 * t);
  store(p.y + block_index() * 128 + t, sum);
}
"""


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (1, "thread 0: the read .* meets a copy in flight: a wait is missing"),
        (2, "thread 0: the read .* meets a copy in flight: a wait is missing"),
        (3, "thread 0: it ends before its copy"),
        (4, r"\(0, 0, 0\), thread 96: the read of 16 bytes .*offset 1536.*bounds"),
    ],
)
def test_direct_loads_arrive_only_at_their_wait(fault, report):
    def direct(fault):
        return lambda x: bind(
            Probe(fault, DIRECT_KERNEL, "arch/buffer.h"), x, backend=_backend.current()
        )[0]

    expected = X.reshape(BLOCKS, BLOCK)[:, ::-1].ravel() + X * (np.arange(X.size) % 2 == 0)
    with emulate("gfx950"):
        with pytest.raises(jax.errors.JaxRuntimeError, match=report):
            run(direct(fault), X)
        np.testing.assert_array_equal(run(direct(0), X), expected)
