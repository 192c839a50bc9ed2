"""The experts' biases, as an epilogue adds them to the rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ck_jax._backend import Backend
from ck_jax._engine.placement import explicit_sharding
from ck_jax._ops.experts.grouped import grouped, per_row
from ck_jax._ops.experts.routing import Routes
from ck_jax._ops.gemm.layer import layer, run
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._programs.dtypes import accumulate_type, is_float
from ck_jax._programs.shards import entries


def with_bias(
    y: jax.Array, bias: jax.Array, routes: Routes, spec: GemmSpec, backend: Backend
) -> jax.Array:
    """Returns `y + bias[routes.experts]`, where `y` is the product that `spec` describes."""
    aval = jax.typeof(y)
    if sharding := explicit_sharding(aval.sharding.mesh, (None, entries(aval)[-1])):
        bias = jax.sharding.reshard(bias, sharding)
    wide = accumulate_type(spec.accumulate if is_float(spec.accumulate) else "float32")
    # The gradient is summed from the cotangent that the weights' gradient reads.
    narrow = "bfloat16" if spec.multiply == "bfloat16" else wide
    return y + _looked_up(wide, narrow, backend, bias, routes.experts, routes.group_sizes)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _looked_up(
    wide: str, narrow: str, backend: Backend, bias: jax.Array, experts: jax.Array, sizes: jax.Array
) -> jax.Array:
    return per_row(bias, experts, sizes).astype(wide)


@_looked_up.defjvp
def _(wide: str, narrow: str, backend: Backend, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """A lookup's transpose would add atomically. That of a product with ones has a fixed order."""
    bias, experts, sizes = primals

    def as_product(bias: jax.Array) -> jax.Array:
        ones = jnp.ones((experts.shape[0], 1), narrow)
        bare = grouped(ones, bias[:, None], sizes, backend, dtype=narrow, precision="highest")
        return run(partial(layer, bare, backend), backend).astype(wide)

    # A product's tangent has a kernel for its transpose, and the product itself has none.
    _, tangent = jax.jvp(as_product, (bias,), tangents[:1])
    return _looked_up(wide, narrow, backend, *primals), tangent
