"""The experts' biases, as an epilogue adds them to the rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ck_jax import _backend
from ck_jax._backend import Backend
from ck_jax._fusion.dtypes import accumulate_type, is_float
from ck_jax._ops.experts.grouped import grouped, per_row
from ck_jax._ops.gemm.layer import layer, run
from ck_jax._plan.gemm.spec import GemmSpec


def bias_of_rows(
    spec: GemmSpec, bias: jax.Array, experts: jax.Array, group_sizes: jax.Array
) -> jax.Array:
    """Returns `bias[experts]`, widened to be added to the product that `spec` describes."""
    wide = accumulate_type(spec.accumulate if is_float(spec.accumulate) else "float32")
    # The gradient is summed from the cotangent that the weights' gradient reads.
    narrow = "bfloat16" if spec.multiply == "bfloat16" else wide
    return _looked_up(wide, narrow, _backend.current(), bias, experts, group_sizes)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _looked_up(
    wide: str, narrow: str, backend: Backend, bias: jax.Array, experts: jax.Array, sizes: jax.Array
) -> jax.Array:
    return per_row(bias, experts).astype(wide)


@_looked_up.defjvp
def _(wide: str, narrow: str, backend: Backend, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """A lookup's transpose would add atomically. That of a product with ones has a fixed order."""
    _, experts, sizes = primals

    def layers() -> jax.Array:
        ones, rows = jnp.ones((experts.shape[0], 1), narrow), tangents[0][:, None]
        return layer(
            grouped(ones, rows, sizes, backend, dtype=narrow, precision="highest"), backend
        )

    return _looked_up(wide, narrow, backend, *primals), run(layers, backend).astype(wide)
