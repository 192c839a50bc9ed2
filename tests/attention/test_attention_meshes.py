"""Attention with its batch and its heads sharded, on four devices."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from attention_cases import distance
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from plain_attention import assert_agree, dense, inputs, ours, step

import ck_jax as ck

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
TOKENS = P("x", None, "y")


def on_mesh(kind, devices):
    return jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=devices))


def placed(args, specs):
    mesh = jax.sharding.get_mesh()
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]


def specs_for(groups):
    of_keys = TOKENS if groups % 2 == 0 else P("x")
    return TOKENS, of_keys, of_keys, P("y"), P("y"), P(), P("x")


def collectives(compiled):
    return set(re.findall(r" (all-\w+|all-to-all|collective-permute)\(", compiled.as_text()))


@functools.cache
def expected_step(groups, queries=5):
    return jax.jit(step(dense))(*inputs(groups=groups, queries=queries))


@pytest.mark.parametrize(("kind", "backend", "groups"), [(EXPLICIT, "auto", 1), (AUTO, "auto", 1)])
def test_devices_only_add_gradients(cpu_devices, kind, backend, groups):
    expected = expected_step(groups)
    with on_mesh(kind, cpu_devices), ck.backend(backend):
        args = placed(inputs(groups=groups), specs_for(groups))
        compiled = jax.jit(step(ours)).lower(*args).compile()
        actual = compiled(*args)
    assert_agree(actual, expected)
    assert collectives(compiled) == {"all-reduce"}
    assert actual[1][0].sharding.is_equivalent_to(args[0].sharding, 4)


def test_shard_map(cpu_devices):
    expected = expected_step(1, queries=300)
    with on_mesh(EXPLICIT, cpu_devices), ck.backend("auto"):
        mapped = jax.shard_map(ours, in_specs=specs_for(1), out_specs=(TOKENS, TOKENS))
        actual = jax.jit(step(mapped))(*placed(inputs(groups=1, queries=300), specs_for(1)))
    assert_agree(actual, expected, atol=1e-3)


def with_positions(q, k):
    def score(scores):
        return scores + jnp.arange(6.0)[:, None, None] * distance(scores) / 8

    options = {"is_causal": True, "dropout_rate": 0.5, "dropout_key": jax.random.key(0)}
    return ck.attention(q, k, k, score=score, precision="highest", **options)


@pytest.mark.parametrize(
    ("kind", "spec"), [(AUTO, TOKENS), (EXPLICIT, TOKENS), (EXPLICIT, P(None, "x", None, "y"))]
)
def test_a_kernel_has_the_positions_and_the_dropout_of_the_whole(cpu_devices, kind, spec):
    """Each device has heads of two of the three groups."""
    q, k = inputs(heads=6, groups=3, queries=8)[:2]
    with ck.backend("xla"):
        expected = jax.jit(with_positions)(q, k)
    with on_mesh(kind, cpu_devices):
        q, k = placed([q, k], [spec, P("x")])
        out = jax.jit(with_positions)(q, k)
    assert_agree(out, expected)
    assert kind == AUTO or out.sharding.spec[:3] == q.sharding.spec[:3]
