"""What the layers of both frameworks share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax import _backend
from ck_jax._ops import arguments, rounding
from ck_jax._ops.gemm.operands import advise_on_promotion
from ck_jax._programs.dtypes import is_float
from ck_jax._programs.trace import trace

Function = Callable[..., Any]


@contextmanager
def importing(package: str) -> Iterator[None]:
    """Explains a missing framework. One that is present but broken keeps its own error."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"These layers need {package}, which is not installed. Run `pip install {package}`, "
            f"or install ck_jax with its extra [{package}].",
            name=package,
        ) from None


def normalized_shape(inputs: list[jax.Array], prologue: Function | None) -> tuple[int, ...]:
    """The shape that a norm sees: that of its prologue's result."""
    if (combine := arguments.function(prologue, "prologue")) is None:
        return jnp.broadcast_shapes(*(x.shape for x in inputs))
    traced = trace(
        lambda: arguments.array(combine(*rounding.widen(inputs)), "The prologue's result")
    )
    return traced.function.outputs[0].shape


def promoted(*arrays: Any) -> np.dtype:
    """The float type of a computation on `arrays`, of which some may be None."""
    dtype = jnp.result_type(*(x.dtype for x in arrays if x is not None))
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.dtype(jnp.float32)


def product_dtype(x: Any, weight: Any, bias: Any) -> np.dtype:
    """The type in which a linear layer multiplies, if it was given none."""
    dtype = promoted(x, weight, bias)
    # Unlike in `ck.gemm`, a quantized weight promotes as the array that it stands for.
    stored = jax.ShapeDtypeStruct(weight.shape, weight.dtype)
    advise_on_promotion(_backend.current(), x, stored, dtype.name, "Give the layer dtype=jnp.{}")
    return dtype


def as_factor(x: Any, dtype: Any) -> Any:
    """`x` as a GEMM takes it. The GEMM casts floats itself, so that their gradients stay wide."""
    return x if is_float(x.dtype) else x.astype(dtype)


def plus(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return y
    return y + jax.lax.expand_dims(bias.astype(y.dtype), range(y.ndim - bias.ndim))


def after_bias(bias: jax.Array | None, epilogue: Function | None) -> Function:
    """The epilogue that adds `bias`, and then applies the caller's."""
    then = arguments.function(epilogue, "epilogue") or (lambda y: y)
    return lambda y: then(plus(y, bias))
