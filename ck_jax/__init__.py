"""Fused normalization, rearrange and GEMM kernels for JAX."""

from ck_jax._backend import backend
from ck_jax._errors import UnsupportedError
from ck_jax._explain import explain
from ck_jax._ops.rearrange import column_to_image, image_to_column

__all__ = ["UnsupportedError", "backend", "column_to_image", "explain", "image_to_column"]
