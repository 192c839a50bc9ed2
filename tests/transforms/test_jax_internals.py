"""The undocumented names that we take from JAX: one that changes fails here, by its name."""

import inspect
import re
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

import ck_jax as ck
from ck_jax import _internals as internals
from ck_jax._programs.jit_shardings import jit_devices
from ck_jax._programs.trace import closed_trace


def test_one_module_imports_private_names():
    sources = Path(ck.__file__).parent.rglob("*.py")
    private = re.compile(r"^\s*(from|import) jax(lib)?\.(\w*\b_|interpreters)", re.MULTILINE)
    assert [p.name for p in sources if private.search(p.read_text())] == ["_internals.py"]


def test_trace_to_jaxpr_dynamic_keeps_arguments_and_constants_apart():
    constant, x = np.float32([1, 2]), np.float32([30, 50])
    assert closed_trace(lambda y: y - constant, x)(x)[0].tolist() == [29, 48]


def test_error_checks_is_the_table_of_checkify_rules():
    assert callable(internals.error_checks[lax.div_p])
    assert "error" in internals.checkify_jaxpr.__code__.co_varnames


def test_mem_kind_to_space_reads_an_offloading_policy():
    spaces = [internals.mem_kind_to_space(kind) for kind in ("device", "pinned_host")]
    assert spaces == [jax.memory.Space.Device, jax.memory.Space.Host]


def test_is_under_jit_sees_through_other_transformations():
    seen = []
    gradients = jax.vmap(jax.grad(lambda x: seen.append(internals.is_under_jit()) or x))
    gradients(jax.numpy.ones(2))
    jax.jit(gradients).trace(jax.numpy.ones(2))
    assert seen == [False, True]


def test_the_shardings_of_a_jit_reach_its_trace_and_that_of_a_nested_one(cpu_devices):
    seen, inner = [], jax.jit(lambda x: seen.append(jit_devices.value))
    everywhere = jax.NamedSharding(jax.sharding.Mesh(cpu_devices, "x"), jax.P())
    for shardings in ({}, {"in_shardings": everywhere}, {"out_shardings": everywhere}):
        jax.jit(lambda x: inner(x) or x, **shardings).trace(1.0)
    assert seen == [1, 4]  # the last two share the nested trace


def test_a_partitioner_of_custom_calls_can_be_registered():
    signature = internals.register_custom_call_partitioner.__doc__.splitlines()[0]
    names = "name", "prop_user_sharding", "partition", "infer_sharding_from_operands", "c_api"
    assert all(f"{name}:" in signature for name in names)
    assert "c_api=" in inspect.getsource(internals.register_plugin_callbacks)


def test_hlo_sharding_lists_the_device_of_each_tile():
    sharding = internals.HloSharding.from_string("{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}")
    assert sharding.is_tiled()
    assert not internals.HloSharding.replicate().is_tiled()
    assert list(sharding.tile_assignment_dimensions()) == [2, 1, 2]
    assert list(sharding.tile_assignment_devices()) == [0, 2, 1, 3]


def test_a_lowering_rule_can_tell_an_export():
    seen, probe = [], Primitive("probe")
    probe.def_abstract_eval(lambda x: x)

    def rule(ctx, x):
        seen.append(internals.is_export(ctx))
        return [x]

    internals.register_lowering(probe, rule)
    jax.jit(probe.bind).lower(1.0)
    jax.export.export(jax.jit(probe.bind))(1.0)
    assert seen == [False, True]


def test_a_lowering_rule_can_learn_its_devices_and_run_again_for_others(cpu_devices):
    seen, probe = [], Primitive("probe")
    probe.def_abstract_eval(lambda x: x)

    def rule(ctx, x):
        internals.lower_for_each_device(probe)
        seen.extend(internals.devices_being_lowered_for())
        return [x]

    internals.register_lowering(probe, rule)
    function = jax.jit(probe.bind)
    for device in cpu_devices[1:3]:
        function.lower(jax.device_put(1.0, device))
    assert seen == cpu_devices[1:3]


def test_the_lowering_rule_of_a_primitive_can_be_read():
    probe, rule = Primitive("probe"), lambda ctx, x: [x]
    internals.register_lowering(probe, rule)
    assert internals.lowering_rule(probe) is rule


def test_scan_can_be_written_as_a_while_loop():
    xs = jax.numpy.arange(5.0)
    running_sums = partial(lax.scan, lambda total, x: (total + x, total), unroll=2)
    scan = jax.make_jaxpr(running_sums)(xs[0], xs).eqns[-1]
    as_while = partial(internals.scan_as_while, **scan.params)
    assert "while" in str(jax.make_jaxpr(as_while)(xs[0], xs))
    assert as_while(xs[0], xs)[1].tolist() == [0, 0, 1, 3, 6]


def test_constants_can_be_kept_from_folding():
    with jax.ensure_compile_time_eval(), internals.eager_constant_folding(False):
        assert len(jax.make_jaxpr(lambda: lax.sin(1.0))().eqns) == 1


def test_a_primitive_can_be_given_its_rules():
    double = Primitive("double")
    double.def_impl(partial(internals.apply_primitive, double))
    double.def_abstract_eval(lambda x: x)
    internals.register_lowering(double, internals.lower_fun(lambda x: 2 * x, False))
    internals.defjvp(double, lambda t, x: double.bind(t))
    internals.defvectorized(double)

    def transpose(cotangent, x):
        assert internals.is_undefined_primal(x)
        return [double.bind(internals.instantiate_zeros(cotangent))]

    internals.primitive_transposes[double] = transpose
    assert jax.vmap(jax.grad(double.bind))(jax.numpy.ones(2)).tolist() == [2, 2]
    assert double in internals.primitive_jvps
    assert double in internals.fancy_primitive_batchers


def test_zero_tangents_can_be_made():
    aval = jax.typeof(1.0)
    assert internals.instantiate_zeros(internals.Zero(aval)) == internals.zeros_like_aval(aval) == 0


def test_dead_code_and_checkpoints_have_tables_of_rules():
    jaxpr = jax.make_jaxpr(lambda x: (lax.sin(x), x))(1.0).jaxpr
    assert internals.dce_jaxpr(jaxpr, [False, True])[0].eqns == []
    assert lax.scan_p in internals.dce_rules
    assert lax.scan_p in internals.partial_eval_jaxpr_custom_rules
