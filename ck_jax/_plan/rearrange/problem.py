"""One call of either op, and the parts of its launch that every rearrange kernel shares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import jax.numpy as jnp

from ck_jax._errors import UnsupportedError
from ck_jax._plan.launch import Argument, Buffer, Launch, Plan, Pointer, instantiate
from ck_jax._plan.rearrange.geometry import Geometry
from ck_jax._plan.sizes import Size, ceil_div, maximum, typical
from ck_jax._programs.dtypes import CPP_TYPES, accumulate_type, bits, is_float

Direction: TypeAlias = Literal["image_to_column", "column_to_image"]

VECTOR_BYTES = 16

# Offsets up to this are 32-bit, which leaves room for tiles that hang over the edge.
_MAX_32_BIT_OFFSET = 2**30


@dataclass(frozen=True)
class RearrangeProblem:
    direction: Direction
    geometry: Geometry
    images: Size
    operand: Buffer
    result: Buffer
    dtype: str  # as which the kernel reads the buffers
    mean: bool

    @property
    def copies_bits(self) -> bool:
        return self.direction == "image_to_column" and not self.mean

    @property
    def element_bytes(self) -> int:
        return bits(self.dtype) // 8

    @property
    def sum_dtype(self) -> str:
        if is_float(self.dtype):
            return accumulate_type(self.dtype)
        return f"uint{max(bits(self.dtype), 32)}"

    @property
    def typical_size(self) -> int:
        """The elements of the larger array, for the whole batch."""
        return typical(self.images) * max(self.geometry.columns_size, self.geometry.image_size)

    @property
    def _footprint(self) -> int:
        return max(self.geometry.columns_size, self.geometry.padded_size)

    @property
    def has_32_bit_offsets(self) -> bool:
        return self._footprint <= _MAX_32_BIT_OFFSET

    def with_channels(self, channels: int, dtype: str) -> "RearrangeProblem":
        return replace(self, geometry=replace(self.geometry, channels=channels), dtype=dtype)

    def simplified(self) -> "RearrangeProblem":
        """The same problem, with the widest pixels and in one of the types that kernels take."""
        problem = replace(self, geometry=self.geometry.with_widest_pixels())
        dtype, width = jnp.dtype(self.dtype), bits(self.dtype)
        if self.copies_bits or jnp.issubdtype(dtype, jnp.integer):
            part = f"uint{min(width, 64)}"
        elif jnp.issubdtype(dtype, jnp.complexfloating):
            part = f"float{width // 2}"
        elif self.dtype in CPP_TYPES:
            part = self.dtype
        else:
            raise UnsupportedError(f"no kernel does arithmetic in {self.dtype}")
        return problem.with_channels(problem.geometry.channels * width // bits(part), part)

    def gpu_plan(
        self,
        kernel: str,
        *,
        blocks: Callable[[Size], Size],
        threads: int,
        constants: Mapping[str, int],
        generic: bool = False,
        blocks_per_core: int = 1,
    ) -> Plan:
        """Runs a kernel of ffi/kernels/rearrange/, on `blocks(n)` blocks a chunk of n images."""
        chunks = ceil_div(self.images, max(_MAX_32_BIT_OFFSET // self._footprint, 1))
        chunk_images = ceil_div(self.images, maximum(chunks, 1))
        launch = self.launch(
            kernel,
            f"kernels/rearrange/{kernel}.h",
            grid=(blocks(chunk_images), chunks),
            block=threads,
            sizes={"images": self.images, "chunk_images": chunk_images},
            constants={"threads": threads, **constants},
            generic=generic,
            blocks_per_core=blocks_per_core,
        )
        return Plan((launch,))

    def launch(
        self,
        kernel: str,
        header: str,
        *,
        grid: Sequence[Size],
        block: int,
        sizes: Mapping[str, Size],
        constants: Mapping[str, int],
        generic: bool,
        blocks_per_core: int = 1,
    ) -> Launch:
        """The source of a `generic` launch holds nothing of the geometry."""
        sums = self.direction == "column_to_image"
        arguments: dict[str, Argument] = {
            "columns" if sums else "image": Pointer(self.operand, dtype=self.dtype),
            "image" if sums else "columns": Pointer(self.result, writable=True, dtype=self.dtype),
            **sizes,
        }
        if generic and sums:
            arguments["mean"] = int(self.mean)
        else:
            constants = {**constants, "mean": self.mean}
        if generic:
            members, geometry_arguments = self.geometry.as_arguments()
            arguments.update(geometry_arguments)
        else:
            members = self.geometry.as_constants()
        return instantiate(
            f"ck_{self.direction}_{kernel}{'_generic' if generic else ''}",
            header,
            f"rearrange::{kernel}_{self.direction}",
            arguments=arguments,
            grid=grid,
            block=block,
            constants=constants,
            types={
                "Element": CPP_TYPES[self.dtype],
                "Sum": CPP_TYPES[self.sum_dtype],
                "Int": "i32" if self.has_32_bit_offsets else "i64",
            },
            members=members,
            blocks_per_core=blocks_per_core,
        )
