"""Orbax, Flax and Equinox save and restore a `Quantized` by their usual calls."""

import importlib
import sys

import jax
import jax.numpy as jnp
import pytest
from quantized_checks import assert_same_arrays, random_codes, random_weight

import ck_jax as ck
from ck_jax._checkpoints.imports import after_import


def weights(seed):
    def weight(*args, **options):
        return random_weight(*args, **options, seed=seed)

    return {
        "int4": weight("int4", (24, 1), (45, 7)),
        "gptq": weight("uint4", (32, 1), zeros="uint4", index=True),
        "mxfp4": weight("float4_e2m1fn", (32, 1), scale="float8_e8m0fnu"),
        "fp8": weight("float8_e4m3fn", (32, 8), scale="bfloat16"),
        "one scale": ck.Quantized(random_codes((4, 4), "int8", seed), jnp.float32(seed + 2)),
    }


SAVED, TARGET = weights(0), weights(1)


def test_orbax(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", SAVED)
        checkpointer.wait_until_finished()
        for target in (TARGET, jax.tree.map(ocp.utils.to_shape_dtype_struct, TARGET)):
            assert_same_arrays(checkpointer.restore(tmp_path / "step", target), SAVED)


def test_orbax_with_arrays_of_numpy_and_on_a_mesh(tmp_path, cpu_devices):
    ocp = pytest.importorskip("orbax.checkpoint")
    rows = jax.NamedSharding(jax.make_mesh((2,), ("k",), devices=cpu_devices[:2]), jax.P("k"))

    def placed(q):
        return {
            "host": jax.device_get(q),
            "mesh": jax.device_put(q, rows),
            "key": jax.random.key(0),
        }

    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.StandardSave(placed(SAVED["gptq"])))
        manager.wait_until_finished()
        restored = manager.restore(0, args=ocp.args.StandardRestore(placed(TARGET["gptq"])))
    assert_same_arrays([restored["host"], restored["mesh"]], [SAVED["gptq"]] * 2)
    assert restored["mesh"].values.sharding.is_equivalent_to(rows, 2)


def test_flax():
    serialization = pytest.importorskip("flax.serialization")
    assert_same_arrays(serialization.from_bytes(TARGET, serialization.to_bytes(SAVED)), SAVED)
    with pytest.raises(ValueError, match=r"saved state has.*zero_point"):
        serialization.from_bytes(TARGET["int4"], serialization.to_bytes(SAVED["gptq"]))


@pytest.mark.parametrize("is_first", [True, False])
def test_a_framework_may_be_imported_first_or_last(is_first, tmp_path, monkeypatch):
    name, seen = f"framework_{is_first}", []
    (tmp_path / f"{name}.py").write_text("READY = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    if is_first:
        importlib.import_module(name)
    after_import(name, lambda module: seen.append(module.READY))
    assert seen == [True] * is_first
    importlib.import_module(name)
    assert seen == [True]


def test_nnx_state(tmp_path):
    nnx, ocp = pytest.importorskip("flax.nnx"), pytest.importorskip("orbax.checkpoint")
    from flax import serialization

    def model(weights):
        return nnx.Dict({name: nnx.Param(q) for name, q in weights.items()})

    def check(restored):
        assert_same_arrays({name: restored[name].get_value() for name in SAVED}, SAVED)

    graph, state = nnx.split(model(TARGET))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", nnx.state(model(SAVED)))
        checkpointer.wait_until_finished()
        check(nnx.merge(graph, checkpointer.restore(tmp_path / "step", state)))

    data = serialization.to_bytes(nnx.to_pure_dict(nnx.state(model(SAVED))))
    nnx.replace_by_pure_dict(state, serialization.from_bytes(nnx.to_pure_dict(state), data))
    check(nnx.merge(graph, state))


def test_equinox(tmp_path):
    eqx = pytest.importorskip("equinox")
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", SAVED)
    for like in (TARGET, eqx.filter_eval_shape(lambda: TARGET)):
        assert_same_arrays(eqx.tree_deserialise_leaves(tmp_path / "model.eqx", like), SAVED)
