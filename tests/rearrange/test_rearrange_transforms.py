"""Both ops under vmap, derivatives of any order, sharding and export."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from index_map import Case
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same_bits, f64, random_array, run

LAST = Case((6, 5), (3, 2), strides=(2, 1), padding=1, channels=6, groups=2, batch=(4,))
FIRST = replace(LAST, channels=4, groups=None, channels_first=True)
both_layouts = pytest.mark.parametrize("case", [LAST, FIRST], ids=["last", "first"])


@both_layouts
def test_nested_vmap_is_one_call(case):
    whole = replace(case, batch=(2, 3, *case.batch))
    image, columns = random_array(whole.image_shape), random_array(whole.columns_shape)

    def mapped(fn, x):
        return run(jax.vmap(jax.vmap(fn, 1), -1), np.moveaxis(x, (0, 1), (-1, 1)), calls=1)

    assert_same_bits(mapped(case.unfold, image), whole.expected_columns(image))
    whole.assert_sums(mapped(case.fold, columns), columns)


@both_layouts
def test_each_is_the_transpose_of_the_other(case):
    image, columns = random_array(case.image_shape), random_array(case.columns_shape)
    (folded,) = run(jax.linear_transpose(case.unfold, image), columns, calls=1)
    (unfolded,) = run(jax.linear_transpose(case.fold, columns), image, calls=1)
    case.assert_sums(folded, columns)
    assert_same_bits(unfolded, case.expected_columns(image))


@both_layouts
def test_derivatives_of_a_mean_are_kernels(case):
    """The gradient of sum(mean(c)**3) / 3, and its derivative along v, forward and in reverse."""
    columns, v = random_array(case.columns_shape), random_array(case.columns_shape, seed=1)
    gradient = jax.grad(lambda c: (case.fold(c, "mean") ** 3).sum() / 3)

    def mean(c):
        return case.expected_image(f64(c)) / case.coverage()

    def transposed(image):
        return case.expected_columns(image / case.coverage())

    first, forward = run(lambda c, v: jax.jvp(gradient, (c,), (v,)), columns, v, calls=4)
    reverse = run(jax.grad(lambda c, v: (gradient(c) * v).sum()), columns, v, calls=3)
    assert_close(first, transposed(mean(columns) ** 2))
    assert_close(forward, transposed(2 * mean(columns) * mean(v)))
    assert_close(reverse, transposed(2 * mean(columns) * mean(v)))


def test_per_example_gradients():
    image, weights = random_array(LAST.image_shape), random_array(LAST.columns_shape, seed=1)
    gradients = jax.vmap(jax.grad(lambda x, w: (LAST.unfold(x) * w).sum()))
    LAST.assert_sums(run(gradients, image, weights, calls=1), weights)


def test_integer_images_have_no_tangent():
    image = random_array(LAST.image_shape, "int32") % 100
    gradient = run(jax.grad(lambda scale, x: (scale * LAST.unfold(x)).sum()), 1.0, image, calls=1)
    assert gradient == LAST.expected_columns(image).sum()


def _sharded(case, devices, axis_type, spec):
    """There and back on two devices. Returns whether anything was gathered."""
    image = random_array(case.image_shape)
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=devices[:2])

    def both(x):
        columns = case.unfold(x)
        return columns, case.fold(columns)

    with jax.set_mesh(mesh):
        placed = jax.device_put(image, NamedSharding(mesh, spec))
        compiled = jax.jit(both).lower(placed).compile()
        columns, folded = map(np.asarray, compiled(placed))
    assert_same_bits(columns, case.expected_columns(image))
    case.assert_sums(folded, columns)
    assert compiled.as_text().count('custom_call_target="ck_jax') == 2
    return any(name in compiled.as_text() for name in ("all-gather", "all-reduce", "all-to-all"))


@pytest.mark.parametrize(
    ("case", "axis_type", "spec"),
    [
        (LAST, AxisType.Auto, P("x")),
        (LAST, AxisType.Explicit, P("x")),
        (LAST, AxisType.Explicit, P(None, None, None, "x")),
        (FIRST, AxisType.Auto, P(None, "x")),
        (FIRST, AxisType.Explicit, P(None, "x")),
    ],
)
def test_batches_groups_and_planes_stay_on_their_devices(case, axis_type, spec, cpu_devices):
    assert not _sharded(case, cpu_devices, axis_type, spec)


@pytest.mark.parametrize(
    ("case", "spec"),
    [(LAST, P(None, "x")), (replace(LAST, groups=3), P(None, None, None, "x"))],
    ids=["rows", "within groups"],
)
def test_other_axes_are_gathered(case, spec, cpu_devices):
    assert _sharded(case, cpu_devices, AxisType.Explicit, spec)


@both_layouts
def test_export_with_a_symbolic_batch(case):
    shape = (*jax.export.symbolic_shape("n"), *case.image_shape[1:])
    both = jax.jit(lambda x: case.fold(case.unfold(x)))
    check = jax.export.DisabledSafetyCheck.custom_call("ck_jax_rearrange")
    exported = jax.export.export(both, disabled_checks=[check])(
        jax.ShapeDtypeStruct(shape, jnp.float32)
    )
    assert "ck_jax_rearrange" in exported.mlir_module()
    image = random_array(case.image_shape)
    case.assert_sums(np.asarray(exported.call(image)), case.expected_columns(image))
