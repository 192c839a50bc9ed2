"""A `Quantized` on the host, and the exact rewritings that bring one into a format's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ck_jax._checkpoints import packing

FLOATS = ("float16", "bfloat16", "float32", "float64")
INDICES = ("int32", "int64", "int16", "uint32")


@dataclass(frozen=True)
class Weight:
    """The arguments of `Quantized`. In the published formats, `values` is (..., K, N).

    A weight that is to be written has its `group_index` at the rank of `values`.
    """

    values: np.ndarray
    scale: np.ndarray
    block: tuple[int, ...] | None = None
    dtype: np.dtype | None = None
    zero_point: np.ndarray | None = None
    group_index: np.ndarray | None = None

    @property
    def arrays(self) -> dict[str, np.ndarray | None]:
        names = "values", "scale", "zero_point", "group_index"
        return {name: getattr(self, name) for name in names}

    @property
    def is_matrix(self) -> bool:
        return self.values.ndim >= 2 and self.values.size > 0

    def matrix_shape(self, method: str, types: Sequence[str]) -> tuple[int, ...]:
        """(K, N), if the format `method`, whose values have one of `types`, can hold such."""
        if self.values.dtype.name not in types:
            wanted = " or ".join(types)
            raise cannot_hold(method, f"its values are {self.values.dtype}, and not {wanted}")
        if not self.is_matrix:
            raise cannot_hold(method, f"its shape is {self.values.shape}, and not (..., K, N)")
        return self.values.shape[-2:]

    def in_blocks(self, method: str, rows: int, columns: int, *, ordered: bool = False) -> "Weight":
        """The same weight with a scale for each block of that size, in a type of `FLOATS`.

        Scales are repeated where they must be, but never merged. Only an `ordered` format has
        room for a `group_index`.
        """
        block = matrix_block(self.values, rows, columns)
        sources = [self._source_blocks(method, axis, block) for axis in range(len(block))]
        if not ordered and (self.groups(rows) != runs(self.values.shape[-2], rows)).any():
            raise cannot_hold(method, "it has a group_index, but the config no activation order")

        def regrouped(x: np.ndarray) -> np.ndarray:
            return x.reshape(x.shape or (1,) * len(block))[np.ix_(*sources)]

        scale = self.scale if self.scale.dtype.name in FLOATS else self.scale.astype(np.float32)
        zero_point = None if self.zero_point is None else regrouped(self.zero_point)
        return replace(self, scale=regrouped(scale), block=block, zero_point=zero_point)

    def _source_blocks(self, method: str, axis: int, block: tuple[int, ...]) -> np.ndarray:
        """For each block of size `block` along `axis`, the present block in which it lies."""
        length, size = self.values.shape[axis], block[axis]
        count = self.scale.shape[axis] if self.scale.ndim else 1
        present = length if count == 1 else self.block[axis] if self.block else 1
        starts = np.arange(0, length, size)
        if self.group_index is not None and axis == len(block) - 2:
            if self.group_index.shape[-2:] == (length, 1) and count == len(starts):
                return np.arange(count)
        elif present % size == 0 or present >= length:
            return starts // present
        raise cannot_hold(
            method,
            f"it has scales of shape {self.scale.shape} and block={self.block}, but the config's "
            f"group or block size means block={block}",
        )

    def groups(self, size: int) -> np.ndarray:
        """Each row's group, as (..., K), if groups are of `size` rows."""
        index = self.group_index
        groups = runs(self.values.shape[-2], size) if index is None else index[..., 0]
        return np.broadcast_to(groups, self.values.shape[:-1]).astype(np.int32)

    def codes(self, method: str, bits: int) -> tuple[np.ndarray, np.ndarray]:
        """Unsigned values and zero points of `bits` bits, whose differences are the weight's."""
        offset = packing.middle(bits) * jnp.issubdtype(self.values.dtype, jnp.signedinteger)
        given = np.zeros(self.scale.shape) if self.zero_point is None else self.zero_point
        zeros = exactly(given.astype(np.float64) + offset, np.uint8)
        if zeros is None or zeros.max() >= 1 << bits:
            raise cannot_hold(method, f"its zero points are not all {self.values.dtype} numbers")
        return packing.bit_patterns(self.values, bits) ^ offset, zeros

    def check_no_zero_point(self, method: str) -> None:
        if self.zero_point is not None and self.zero_point.astype(np.float64).any():
            raise cannot_hold(method, "it has zero points")


def from_codes(
    codes: np.ndarray,
    zeros: np.ndarray | None,
    bits: int,
    scale: np.ndarray,
    block: tuple[int, ...] | None,
    group_index: np.ndarray | None = None,
) -> Weight:
    """The inverse of `Weight.codes`. With no `zeros`, the codes are symmetric about the middle."""
    if zeros is None:
        return Weight(packing.signed(codes, bits), scale, block, group_index=group_index)
    values, zero_point = packing.unsigned(codes, bits), packing.unsigned(zeros, bits)
    return Weight(values, scale, block, zero_point=zero_point, group_index=group_index)


def check_symmetric(method: str, option: str, zeros: np.ndarray, bits: int) -> None:
    if (zeros != packing.middle(bits)).any():
        raise cannot_hold(method, f"it is unsigned or has zero points, but the config has {option}")


def matrix_block(values: np.ndarray, rows: int, columns: int) -> tuple[int, ...]:
    return (*[1] * (values.ndim - 2), rows, columns)


def row_groups(values: np.ndarray, size: int) -> tuple[int, ...] | None:
    """The block of groups along K. One group is a scale for each column, which needs none."""
    return matrix_block(values, size, 1) if size < values.shape[-2] else None


def runs(rows: int, size: int) -> np.ndarray:
    """Each row's group with no activation order."""
    return np.arange(rows) // size


def checked_group_index(name: str, index: np.ndarray, size: int) -> np.ndarray | None:
    """The tensor `name`, with each row's group; or None if the groups are runs of `size` rows."""
    in_order = runs(index.shape[-1], size)
    if index.min() < 0 or index.max() > in_order[-1]:
        raise ValueError(
            f"The tensor {name!r} runs from {index.min()} to {index.max()}, but group_size={size} "
            f"makes the groups 0 to {in_order[-1]}."
        )
    return None if (index == in_order).all() else index.astype(np.int32)


def exactly(x: np.ndarray, dtype: Any) -> np.ndarray | None:
    """`x` in the type `dtype`, unless that would change it."""
    wide = x.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = wide.astype(dtype)
    return narrow if np.array_equal(narrow.astype(np.float64), wide, equal_nan=True) else None


def powers_of_two(method: str, scale: np.ndarray) -> np.ndarray:
    """`scale` as float8_e8m0fnu."""
    if (exponents := exactly(scale, jnp.float8_e8m0fnu)) is None:
        raise cannot_hold(method, "its scales are not all powers of two")
    return exponents


def default_dtype(scale: np.ndarray) -> np.dtype:
    """What a weight stands for: checkpoints keep their scales in the model's type, if any."""
    return scale.dtype if scale.dtype.name in FLOATS else jnp.dtype(jnp.bfloat16)


def cannot_hold(method: str, reason: str) -> ValueError:
    return ValueError(
        f"This {method} config cannot hold the weight exactly: {reason}. Change the config, or "
        "call to_checkpoint() with none."
    )
