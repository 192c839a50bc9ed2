"""A plain JAX function in float64, and how far rounding may move each element of its results."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from support.compare import assert_close
from support.data import f64

_SAMPLES = 32
_OFFSETS = 2**12
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call", "remat2")
_EXACT = ("broadcast_in_dim", "concatenate", "convert_element_type", "max", "min", "neg", "pad")
_EXACT += ("reshape", "select_n", "slice", "split", "squeeze", "transpose")


def in_float64(fn, *args):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(fn)(*f64(args)))


def _evaluate(jaxpr, args, disturb):
    """Runs `jaxpr`, and passes the result of each step that rounds through `disturb`."""
    values = dict(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(variables):
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _CALLS:
            callee = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            results = _evaluate(callee, read(eqn.invars), disturb)
        else:
            results = jax.tree.leaves(eqn.primitive.bind(*read(eqn.invars), **eqn.params))
            results = results if eqn.primitive.name in _EXACT else map(disturb, results)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def sensitivities(fn, *args):
    """For each element of each result, its typical error per unit of relative error in each step.

    Every argument and intermediate value gets an independent random relative error, which forward
    differentiation carries to the results. For a sum, that gives the root of its terms' squares: an
    element with small terms has a small figure, and one whose large terms cancel has a large one.
    """
    rng = np.random.default_rng(0)

    def errors(args, noise):
        def disturbed(amount):
            def disturb(x):
                if not jnp.issubdtype(x.dtype, jnp.floating):
                    return x
                start = rng.integers(_OFFSETS)
                factor = 1 + amount * jnp.resize(noise[start:], x.shape)
                return x * factor.astype(x.dtype)

            results = _evaluate(jaxpr, [*map(disturb, args)], disturb)
            return [jnp.asarray(y, float) for y in results]

        return jax.jvp(disturbed, (0.0,), (1.0,))[1]

    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        jaxpr = jax.make_jaxpr(fn)(*f64(args))
        leaves, sample = jax.tree.leaves(f64(args)), jax.jit(errors)
        squares = [0] * len(jaxpr.out_avals)
        for _ in range(_SAMPLES):
            found = sample(leaves, rng.standard_normal(2 * _OFFSETS + 1))
            squares = [total + np.square(y) for total, y in zip(squares, found, strict=True)]
    return [np.nan_to_num(np.sqrt(total / _SAMPLES), posinf=0) for total in squares]


def assert_like_float64(actual, plain, *args, error):
    """Each element of `actual` is that of `plain` in float64, to within its own tolerance.

    The tolerance is what a relative error of `error` in each step typically does to that element.
    """
    expected = in_float64(plain, *args)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    leaves = jax.tree.leaves(actual), jax.tree.leaves(expected), sensitivities(plain, *args)
    for k, (y, z, sensitivity) in enumerate(zip(*leaves, strict=True)):
        assert_close(y, z, magnitude=0, atol=error * sensitivity, what=f"result {k}")
