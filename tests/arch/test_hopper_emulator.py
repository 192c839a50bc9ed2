"""The emulated sm_90 on a small pipeline of its own, and on faults planted in it."""

import re
from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest
from support import emulate, f64, run

from ck_jax import _backend
from ck_jax._plan.launch import Plan, Pointer, TensorMap, instantiate
from ck_jax._rules.operation import Operation, ResultType, Signature
from ck_jax._rules.primitives import bind

# Each block of a cluster of two multiplies 64 rows of A by all of B. A producer loads A, and half
# of B for both blocks, into one stage. The consumer takes the second A through its registers, and
# its sums leave by TMA. The fault is a run-time argument, so that one compile serves every test.
KERNEL = """
enum { none, no_fill_wait, early_release, no_empty_wait, few_bytes, many_bytes, wrong_parity,
       early_sums, changed_sums, changed_a, no_wgmma_fence, no_commit, own_descriptor,
       no_proxy_fence, no_group_barrier, lone_barrier, no_store_wait, early_overwrite,
       no_cluster_barrier, no_drain, odd_column, odd_address, no_copy_wait, last_load,
       no_kernel_wait, no_swizzle, unwritten_sum };

struct Memory {
  alignas(1024) u8 a[64 * 128], b[32 * 128], sums[64 * 128];
  Vec<f32, 4> biases[128];
  u64 barriers[2];
};

static void produce(const Problem& p, Memory& m, hopper::Barrier filled) {
  using namespace hopper;
  const Barrier emptied = filled[1];
  const int rank = block_index() % 2, error = (p.fault == many_bytes) - (p.fault == few_bytes);
  for (int step = 0; step < 3 + (p.fault == last_load); ++step) {
    if (p.fault != no_empty_wait) emptied.wait((step + 1) % 2);
    filled.arrive_expecting(sizeof m.a + sizeof m.b + 2048 * error);
    tma_load(shared_address(m.a) + 16 * (p.fault == odd_address), p.a,
             BoxOrigin{64 * step + (p.fault == odd_column), 64 * block_index(), 0}, filled);
    const u16 ranks = step < 3 ? 3 : 1 << rank;
    const SharedAddress half = shared_address(m.b) + 2048 * rank;
    tma_load<true>(half, p.b, {64 * step, 16 * rank, 0}, filled, ranks);
  }
  if (p.fault != no_drain) emptied.wait(0);
}

static void multiply(const Problem& p, Memory& m, hopper::Barrier filled, f32 (&sums)[16]) {
  using namespace hopper;
  const int lane = lane_index(), warp = thread_index() / 32 % 4;
  const auto release = [&] {
    if (lane < 2) filled[1].arrive_in(lane);
  };
  for (int step = 0; step < 3; ++step) {
    if (p.fault != no_fill_wait) filled.wait(p.fault == wrong_parity ? 0 : step % 2);
    u32 words[4][4];
    for (int i = 0; i < 4 && step == 1; ++i) {
      const u32 offset = swizzled<128>(16 * warp + lane % 16, 32 * i + lane / 16 * 16);
      const auto loaded = ldmatrix<false>(m.a + offset);
      for (int j = 0; j < 4; ++j) words[i][j] = loaded[j];
    }
    if (p.fault != no_wgmma_fence) wgmma_fence();
    for (int i = 0; i < 4; ++i) {
      const u32 shift = p.fault == own_descriptor ? 2048 * (warp % 2) : 0;
      const u64 a = matrix_descriptor<128, 0>(shared_address(m.a) + 32 * i + shift);
      u64 b = matrix_descriptor<128, 0>(shared_address(m.b) + 32 * i);
      if (p.fault == no_swizzle) b &= ~0ull >> 2;
      if (step == 1) {
        wgmma_async<bf16, true>(sums, words[i], b, true);
      } else {
        wgmma_async<bf16, bf16, true, true>(sums, a, b, step + i > 0);
      }
    }
    if (p.fault != no_commit || step < 2) wgmma_commit();
    const f32 early = sums[0];
    if (p.fault == changed_sums) sums[3] = 0;
    if (p.fault == changed_a) words[2][1] ^= 1;
    if (p.fault == early_release) release();
    wgmma_wait<0>();
    if (p.fault == early_sums) sums[0] = early;
    if (p.fault != early_release) release();
  }
}

static void finish(const Problem& p, Memory& m, const f32 (&sums)[16]) {
  using namespace hopper;
  const int t = thread_index() % 128;
  copy_async(m.biases + t, p.biases + 4 * t, true);
  close_copy_group();
  p.fault == no_copy_wait ? await_copy_groups<1>() : await_copy_groups<0>();
  const f32 bias = load(m.biases + t)[0];
  for (int i = 0; i < 16; ++i) {
    if (p.fault == unwritten_sum && i == 0) continue;
    const int row = t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8;
    const int column = i / 4 * 8 + t % 4 * 2 + i % 2;
    store(reinterpret_cast<f32*>(m.sums + swizzled<128>(row, 4 * column)), sums[i] + bias);
  }
  if (p.fault != no_proxy_fence) fence_async_proxy();
  if (p.fault != no_group_barrier) sync_warpgroup(p.fault == lone_barrier && t < 32 ? 2 : 1);
  if (t != 127) return;
  tma_store(p.y, {0, 64 * block_index(), 0}, shared_address(m.sums));
  tma_store_commit();
  if (p.fault == early_overwrite) store(m.sums, 0);
  if (p.fault != no_store_wait) tma_store_wait_read<0>();
}

static void run(const Problem& p) {
  Memory& m = dynamic_shared<Memory>();
  const hopper::Barrier filled{shared_address(m.barriers)};
  if (thread_index() == 0) {
    filled.initialize(1);
    filled[1].initialize(8);
    hopper::fence_barrier_init();
  }
  p.fault == no_cluster_barrier ? sync_block() : hopper::sync_cluster();
  if (p.fault != no_kernel_wait) await_previous_kernel();
  if (thread_index() == 0) produce(p, m, filled);
  if (thread_index() < 128) return;
  f32 sums[16];
  multiply(p, m, filled, sums);
  finish(p, m, sums);
}
"""
FAULTS = re.findall(r"\w+", KERNEL[KERNEL.index("none") : KERNEL.index("}")])
HEADERS = 'arch/hopper/tma.h"\n#include "arch/hopper/wgmma.h"\n#include "arch/matrix/nvidia.h'

# Small integers make every sum exact. The last boxes reach past each edge.
M, N, K = 250, 28, 168
random = np.random.default_rng(0)
A, B = (random.integers(-8, 8, (lines, K)).astype("bfloat16") for lines in (M, N))
BIAS = np.full(512, 0.5, np.float32)
EXPECTED = f64(A) @ f64(B).T + 0.5


@dataclass(frozen=True)
class Pipeline(Operation):
    fault: str = "none"
    a_map: tuple = ()  # changes to A's tensor map, and
    launch: tuple = ()  # to the launch
    name = "elementwise"

    def signature(self, shapes, dtypes):
        operands = tuple((None,) * len(shape) for shape in shapes)
        return Signature(operands, (ResultType((M, N), np.dtype("float32"), (None, None)),))

    def reference(self, *operands):
        raise AssertionError("the kernel must run")

    def plans(self, operands, results, arch):
        def boxes(buffer, element_bytes, box_rows):
            rows, columns = buffer.shape
            strides, box = (columns * element_bytes, 0), (128 // element_bytes, box_rows, 1)
            return TensorMap(buffer, element_bytes, (columns, rows, 1), strides, box, 128)

        arguments = {
            "a": replace(boxes(operands[0], 2, 64), **dict(self.a_map)),
            "b": boxes(operands[1], 2, 16),
            "y": boxes(results[0], 4, 64),
            "biases": Pointer(operands[2]),
            "fault": FAULTS.index(self.fault),
        }
        shape = {"grid": [4], "block": 256, "cluster": 2, "shared_bytes": 23552, "overlaps": True}
        launch = instantiate(
            "pipeline", HEADERS, "Problem::run", arguments=arguments, members=KERNEL, **shape
        )
        yield Plan((replace(launch, **dict(self.launch)),))

    def __call__(self):
        with emulate("sm_90"):
            return run(lambda *args: bind(self, *args, backend=_backend.current())[0], A, B, BIAS)

    def assert_fails(self, report):
        with pytest.raises(jax.errors.JaxRuntimeError, match=report):
            self()


def test_the_pipeline_multiplies():
    np.testing.assert_array_equal(Pipeline()(), EXPECTED)


REPORTS = {
    "no_fill_wait": "wgmma's read .* meets a copy in flight",
    "early_release": "TMA's write .* races with another wave's access",
    "no_empty_wait": "more than its 1 arrivals in one phase",
    "few_bytes": "TMA's write .* races with another wave's access",
    "many_bytes": r"deadlock(?s:.*)thread 128 to 255: .* lacks 0 of 1 arrivals and 2048 bytes",
    "wrong_parity": "more than its 1 arrivals in one phase",
    "changed_sums": "the sums' registers change",
    "changed_a": "the registers of A change",
    "no_wgmma_fence": "with no wgmma.fence",
    "no_commit": "ends before its wgmma",
    "own_descriptor": "differ in the descriptors",
    "no_proxy_fence": "TMA's read .* a proxy fence is missing",
    "no_group_barrier": "TMA's read .* a barrier is missing",
    "lone_barrier": r"deadlock(?s:.*)thread 128 to 159: waits at barrier 2, which is for 128",
    "no_store_wait": "thread 255: it ends before its TMA store",
    "early_overwrite": "thread 255: the write .* a TMA store has yet to read",
    "no_cluster_barrier": "the read of 8 bytes .* a barrier is missing",
    "no_drain": "may end before another's arrival",
    "odd_column": "begins at column 1, at no multiple of 16 bytes",
    "odd_address": "not aligned to 128 bytes",
    "no_copy_wait": "the read .* meets a copy in flight",
    "last_load": "a block ends before a copy to it",
    "no_kernel_wait": "TMA's copy .* may overlap the previous kernel",
    "no_swizzle": "emulated only for descriptors with a swizzle",
}


@pytest.mark.parametrize("fault", REPORTS)
def test_planted_fault_is_reported(fault):
    Pipeline(fault).assert_fails(REPORTS[fault])


@pytest.mark.parametrize("fault", ["early_sums", "unwritten_sum"])
def test_sums_before_their_wait_and_fresh_shared_memory_are_garbage(fault):
    rows, columns = np.indices((M, N))
    is_first_of_a_lane = (rows % 16 < 8) & (columns < 8) & (columns % 2 == 0)
    expected = np.where(is_first_of_a_lane, np.nan, EXPECTED)
    np.testing.assert_array_equal(Pipeline(fault)(), expected)


@pytest.mark.parametrize(
    ("field", "value", "report"),
    [
        ("byte_offset", 8, "its address is no multiple of 16"),
        ("byte_strides", (2 * K + 8, 0), "a stride is no multiple of 16"),
        ("box", (64, 257, 1), "a side of its box is not 1 to 256"),
        ("box", (128, 32, 1), "longer than its swizzle"),
        ("box", (32, 128, 1), "shorter than their swizzle are not emulated"),
        ("sizes", (K, 0, 1), "a size is not 1 to"),
        ("sizes", (K, M + 1, 1), "TMA's copy .* is out of bounds"),
    ],
)
def test_a_bad_tensor_map_is_refused(field, value, report):
    Pipeline(a_map=((field, value),)).assert_fails(report)


@pytest.mark.parametrize(
    ("field", "value", "report"),
    [
        ("shared_bytes", 20480, "needs 23552 bytes of dynamic shared memory"),
        ("shared_bytes", 228 * 1024, "more shared memory than a core has"),
        ("grid", (3, 1, 1), "not made of whole clusters"),
        ("cluster", 1, "its cluster has no block of rank 1"),
    ],
)
def test_a_bad_launch_is_refused(field, value, report):
    Pipeline(launch=((field, value),)).assert_fails(report)
