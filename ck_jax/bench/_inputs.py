"""Random inputs, made on the device. Constant data would run faster than real data does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

from ck_jax._programs.dtypes import bits
from ck_jax.bench._programs import compile_untimed

# Timed calls take turns through this many bytes, or sets, so that none finds its inputs in a cache.
_ROTATED_BYTES = 128 * 2**20
_MOST_SETS = 16


@dataclass(frozen=True)
class Input:
    """An array of normally distributed values. Integers spread over their type's range."""

    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    scale: float = 1.0
    mean: float = 0.0
    values: tuple[int, ...] = field(default=(), repr=False)  # in place of random ones

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jnp.dtype(self.dtype))


def compile_generator(inputs: Sequence[Input]) -> Compiled:
    """A program that makes one array for each of `inputs`, from a uint32 seed."""

    def generate(seed: jax.Array) -> list[jax.Array]:
        return [_array(spec, seed * len(inputs) + i) for i, spec in enumerate(inputs)]

    return compile_untimed(generate, jax.ShapeDtypeStruct((), jnp.uint32))


def input_sets(inputs: Sequence[Input], generator: Compiled) -> list[list[jax.Array]]:
    """Sets of arrays for timed calls to take turns through."""
    count = min(math.ceil(_ROTATED_BYTES / max(size_in_bytes(inputs), 1)), _MOST_SETS)
    return [generator(np.uint32(seed)) for seed in range(count)]


def uneven_sizes(total: int, groups: int) -> np.ndarray:
    """Sizes of groups that add up to `total`, and differ as much as a router's do."""
    rng = np.random.default_rng(0)
    return rng.multinomial(total, rng.dirichlet(np.full(groups, 4))).astype(np.int32)


def size_in_bytes(arrays: Sequence[Any]) -> int:
    return sum(math.prod(x.shape) * bits(jnp.dtype(x.dtype).name) // 8 for x in arrays)


def _array(spec: Input, seed: jax.Array) -> jax.Array:
    if spec.values:
        return jnp.asarray(np.reshape(spec.values, spec.shape), spec.dtype)
    # An integer hash compiles much faster than jax.random, and its four bytes add up to a bell
    # curve between -3.5 and 3.5.
    word = jax.lax.iota(jnp.uint32, math.prod(spec.shape)) + seed * jnp.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        word = (word ^ (word >> 16)) * jnp.uint32(multiplier)
    word ^= word >> 16
    total = jnp.asarray(sum((word >> shift) & 255 for shift in (0, 8, 16, 24)), jnp.float32)
    normal = ((total - 510) / 147.8).reshape(spec.shape)
    if spec.dtype == "bool":
        return normal > 0
    if jnp.issubdtype(spec.dtype, jnp.integer):
        limits = jnp.iinfo(spec.dtype)
        middle = 0 if limits.min else limits.max / 2
        return jnp.round(middle + normal * ((limits.max - middle) / 3.5)).astype(spec.dtype)
    return (spec.mean + spec.scale * normal).astype(spec.dtype)
