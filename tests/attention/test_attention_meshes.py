"""Attention with its batch and its heads sharded, on four devices."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from plain_attention import assert_agree, dense, inputs, step
from attention_cases import distance
from support import assert_same_bits

import ck_jax as ck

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


from plain_attention import ours


@pytest.mark.parametrize("groups", [2, 1])
@pytest.mark.parametrize("backend", ["auto", "xla", "emulate:gfx942"])
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_devices_only_add_gradients(cpu_devices, kind, backend, groups):
    args = inputs(groups=groups)
    expected = jax.jit(step(dense))(*args)
    with on_mesh(kind, cpu_devices), ck.backend(backend):
        args = placed(args, specs_for(groups))
        compiled = jax.jit(step(ours)).lower(*args).compile()
        actual = compiled(*args)
    assert_agree(actual, expected)
    assert collectives(compiled) == {"all-reduce"}
    assert actual[1][0].sharding.is_equivalent_to(args[0].sharding, 4)


@pytest.mark.parametrize("groups", [2, 1])
def test_shard_map(cpu_devices, groups):
    args = inputs(groups=groups)
    expected = jax.jit(step(dense))(*args)
    with on_mesh(AxisType.Explicit, cpu_devices), ck.backend("auto"):
        mapped = jax.shard_map(ours, in_specs=specs_for(groups), out_specs=(TOKENS, TOKENS))
        assert_agree(jax.jit(step(mapped))(*placed(args, specs_for(groups))), expected)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize("spec", [TOKENS, P(None, "x", None, "y")], ids=["heads", "lengths"])
def test_positions_and_dropout_are_those_of_the_whole(cpu_devices, kind, spec):
    def attend(q):
        def score(scores):
            return scores + jnp.arange(4.0)[:, None, None] * distance(scores)

        key = jax.random.key(0)
        return ck.attention(q, q, q, score=score, is_causal=True, dropout_rate=0.5, dropout_key=key)

    q = inputs(queries=300)[0]
    with ck.backend("auto"):
        fn = lambda q: (
            attend(q),
            jax.grad(lambda q: attend(q).sum())(q),
            jax.jvp(attend, (q,), (q,))[1],
        )
        expected = jax.jit(fn)(q)
        with on_mesh(kind, cpu_devices):
            assert_agree(jax.jit(fn)(*placed([q], [spec])), expected)
