"""Meshes of four devices, and the comparison of a sharded program with plain JAX's."""

import re
from collections import Counter

import jax
from jax.sharding import AxisType, NamedSharding
from op_table import UNOPTIMIZED, assert_trees_agree, gradient

EXPLICIT, AUTO = (AxisType.Explicit,) * 2, (AxisType.Auto,) * 2
MIXED = (AxisType.Explicit, AxisType.Auto)


def using_mesh(types, devices):
    return jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), types, devices=devices))


def placed(args, specs, mesh=None):
    mesh = mesh or jax.sharding.get_mesh()
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]


def collectives(compiled):
    kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    return Counter(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))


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
