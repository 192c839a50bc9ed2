"""Sorts the tokens' choices by expert, and finds the way back."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._ops.experts.grouped import clipped_to_int32


class Routes(NamedTuple):
    """Each of a token's choices is a row. Those that name no expert come after the last group."""

    group_sizes: jax.Array  # (E,)
    experts: jax.Array  # (T * k,): of each row, or E
    tokens: jax.Array  # (T * k,): of each row
    gates: jax.Array  # (T * k,): of each row, or 0
    slots: jax.Array  # (T, k): the row of each choice


@partial(jax.jit, static_argnums=2)
def route(experts: jax.Array, gates: jax.Array, count: int) -> Routes:
    """Routes the (T, k) choices among `count` experts. A group keeps its tokens in their order."""
    chosen = clipped_to_int32(experts.ravel(), -1, count)
    # A radix sort takes a pass for each byte of its keys.
    keys = jnp.where(chosen < 0, count, chosen).astype(np.min_scalar_type(count))
    choices = lax.iota(jnp.int32, keys.shape[0])
    of_rows, order = lax.sort((keys, choices), num_keys=1, is_stable=True)
    is_permutation: Any = {"unique_indices": True, "mode": "promise_in_bounds"}
    slots = jnp.zeros_like(order).at[order].set(choices, **is_permutation)
    return Routes(
        group_sizes=(keys[None] == lax.iota(keys.dtype, count)[:, None]).sum(1, dtype=jnp.int32),
        experts=of_rows.astype(jnp.int32),
        tokens=order // max(experts.shape[1], 1),
        gates=jnp.where(of_rows < count, gates.ravel().at[order].get(**is_permutation), 0),
        slots=slots.reshape(experts.shape),
    )
