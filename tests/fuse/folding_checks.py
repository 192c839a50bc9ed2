"""Random quantized weights with their float64 values, and checks that `fuse` never widens them."""

import jax
import jax.numpy as jnp
import numpy as np
from support import f64, random_array, references_for_kernels

import ck_jax as ck
from ck_jax._programs.function import nested_equations

NARROW = ("int4", "uint4", "int8", "uint8", "float4_e2m1fn", "float8_e4m3fn")


def quantized(shape, block, values="int4", dtype="float32", seed=0, zero=False, index=False):
    """Along the one axis with blocks, an `index` deals the rows to the blocks at random."""
    counts = tuple(-(-n // size) for n, size in zip(shape, block, strict=True))
    rng = np.random.default_rng([seed, *shape])
    scale = rng.uniform(0.5, 1.5, counts) / (1500 if values.endswith("int8") else 50)
    options = {"zero_point": random_array(counts, values, seed + 1)} if zero else {}
    if index:
        axis = int(np.argmax(block))
        options["group_index"] = rng.permutation(shape[axis]).astype("i4") // block[axis]
    narrow = random_array(shape, values, seed)
    return ck.Quantized(narrow, scale.astype("f4"), block, dtype, **options)


def exact(tree):
    """The oracle's view of a pytree: each `Quantized` is an array, and floats are float64."""

    def widened(x):
        if not isinstance(x, ck.Quantized):
            return f64(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
        blocks = [np.arange(n) // size for n, size in zip(x.shape, x.block, strict=True)]
        if x.group_index is not None:
            blocks[int(np.argmax(x.block))] = np.asarray(x.group_index)
        zero = 0 if x.zero_point is None else f64(x.zero_point)[np.ix_(*blocks)]
        return (f64(x.values) - zero) * f64(x.scale)[np.ix_(*blocks)]

    return jax.tree.map(widened, tree, is_leaf=lambda x: isinstance(x, ck.Quantized))


def folded(fn):
    return ck.fuse(lambda p, *args: fn(ck.dequantize(p), *args))


def survey(fn, *args):
    """Returns the GEMMs that read narrow matrices, and the most values that XLA widens at once."""
    gemms, widened = [], [0]
    for eqn in nested_equations([jax.make_jaxpr(lambda *xs: fn(*xs))(*args).jaxpr]):
        sizes = [x.aval.size for x in eqn.invars if x.aval.dtype.name in NARROW]
        if sizes and eqn.primitive.name == "ck_gemm":
            gemms.append(eqn.params["operation"].spec)
        elif eqn.primitive.name in ("convert_element_type", "ck_dequantize"):
            widened += sizes
    return gemms, max(widened)


def assert_has_values(fn, oracle, *args, error=2e-5):
    """`error` is relative to each element, plus the root mean square of its array."""
    with jax.default_matmul_precision("highest"):  # or a GPU would use TensorFloat-32
        actual = jax.jit(lambda *xs: fn(*xs))(*args)
    with jax.enable_x64():
        expected = jax.jit(oracle)(*exact(args))
    for y, z in zip(*map(jax.tree.leaves, f64((actual, expected))), strict=True):
        typical = np.sqrt(np.nanmean(z**2))
        np.testing.assert_allclose(y, z, rtol=error, atol=error * typical)


def assert_folds(fn, *args, transform=lambda fn: fn, widens=0, error=2e-5):
    """`fn` takes the weights first. Returns the GEMMs, which run as their plain references."""
    fused = transform(folded(fn))
    with references_for_kernels():
        gemms, widened = survey(fused, *args)
        assert widened <= widens
        assert_has_values(fused, transform(fn), *args, error=error)
    plain = transform(lambda p, *xs: fn(ck.dequantize(p), *xs))
    types = [jax.tree.leaves(jax.eval_shape(f, *args)) for f in (fused, plain)]
    assert types[0] == types[1]
    return gemms


def with_input_gradient(fn):
    def step(p, x, *others):
        y, pull = jax.vjp(lambda x: fn(p, x, *others), x)
        return y, pull(np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype))

    return step
