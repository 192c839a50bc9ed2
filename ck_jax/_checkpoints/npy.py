"""Gives back the types that `.npy` files lose, in which Equinox saves a pytree's leaves.

NumPy saves int4, float4 and most fp8 types as plain bytes. Equinox then rebuilds the pytree from
what it has loaded, so a node that keeps those types in its static data can restore them.
"""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

LostTypes = tuple[np.dtype | None, ...]
_BYTE = np.dtype("V1")


def lost_types(leaves: Iterable[Any]) -> LostTypes:
    return tuple(x.dtype if (x.dtype.kind, x.dtype.itemsize) == ("V", 1) else None for x in leaves)


def restored(leaf: Any, dtype: np.dtype | None) -> Any:
    is_bytes = dtype is not None and isinstance(leaf, np.ndarray) and leaf.dtype == _BYTE
    return jnp.asarray(leaf.view(dtype)) if is_bytes else leaf
