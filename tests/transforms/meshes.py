"""Meshes of four devices, and the comparison of a sharded program with plain JAX's."""

import math
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import jax
from jax.sharding import AxisType, NamedSharding
from op_table import UNOPTIMIZED, assert_trees_agree, gradient

EXPLICIT, AUTO = (AxisType.Explicit,) * 2, (AxisType.Auto,) * 2
MIXED = (AxisType.Explicit, AxisType.Auto)
_KINDS = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"


def using_mesh(types, devices):
    return jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), types, devices=devices))


def placed(args, specs, mesh=None):
    mesh = mesh or jax.sharding.get_mesh()
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]


def collectives(compiled):
    return Counter(re.findall(rf" ({_KINDS})(?:-start)?\(", compiled.as_text()))


class Transfer(NamedTuple):
    """One array that a collective gives each device."""

    kind: str
    dtype: str
    shape: tuple

    @property
    def bytes(self):
        bits = 8 if self.dtype == "pred" else int(re.search(r"\d+", self.dtype)[0])
        return math.prod(self.shape) * bits // 8


def partitioned(fn, *args, **shardings):
    """Compiles `fn` with the `shardings` of `jax.jit`, and lists the partitioner's transfers.

    The final program would not do: on a CPU, later passes widen 16-bit collectives to float32.
    """
    with tempfile.TemporaryDirectory() as folder:
        dump = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        compiled = jax.jit(fn, **shardings).lower(*args).compile(UNOPTIMIZED | dump)
        (text,) = (path.read_text() for path in Path(folder).glob("*.after_spmd-partitioning.*"))
    transfers = [
        Transfer(kind, dtype, tuple(map(int, re.findall(r"\d+", shape))))
        for types, kind in re.findall(rf" = (.*?) ({_KINDS})\(", text)
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", types)
    ]
    return compiled, transfers


def assert_no_more(mine, theirs):
    assert len(mine) <= len(theirs), (mine, theirs)
    assert sum(t.bytes for t in mine) <= sum(t.bytes for t in theirs), (mine, theirs)


def kernel_operands(compiled):
    """For each kernel call, the shape of its first operand on one device."""
    calls = r'custom_call_target="ck_jax\w+", operand_layout_constraints=\{\w+\[([\d,]*)\]'
    return [tuple(map(int, shape.split(","))) for shape in re.findall(calls, compiled.as_text())]


def with_gradient(fn):
    return lambda *args: (fn(*args), gradient(fn)(*args))


def assert_like_plain_jax(ours, plain, args, *, may_gather=False, transform=with_gradient):
    """Kernels give plain JAX's values and gradients, with no kind of collective that it lacks."""
    mine, theirs = (jax.jit(transform(f)).lower(*args).compile(UNOPTIMIZED) for f in (ours, plain))
    assert kernel_operands(mine)
    actual, expected = mine(*args), theirs(*args)
    assert_trees_agree(actual, expected)
    if not may_gather:
        assert set(collectives(mine)) <= set(collectives(theirs))
        for y, z in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            assert y.sharding.is_equivalent_to(z.sharding, y.ndim)
    return mine
