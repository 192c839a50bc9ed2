"""Convolutions with a bias and SiLU, with channels last and "SAME" padding."""

import math
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

import ck_jax as ck
from benchmarks.case import Case, Suite, label
from benchmarks.result import BARE
from ck_jax.bench import Input


@dataclass(frozen=True)
class Layer:
    image: tuple[int, ...]
    window: tuple[int, ...]
    features: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    is_transposed: bool = False

    @property
    def name(self) -> str:
        traits = {
            "transposed": self.is_transposed,
            f"stride {self.stride}": self.stride > 1,
            f"dilation {self.dilation}": self.dilation > 1,
            "depthwise" if self.groups == self.features else f"{self.groups} groups": self.groups
            > 1,
        }
        own = [trait for trait, holds in traits.items() if holds]
        return ", ".join([label(self.image), label(self.window), *own, f"{self.features} out"])

    def ours(self, x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
        options: dict[str, Any] = {
            "strides": self.stride,
            "dilation": self.dilation,
            "padding": "SAME",
            "epilogue": lambda y: jax.nn.silu(y + bias),
        }
        if self.is_transposed:
            return ck.conv_transpose(x, w, **options)
        return ck.conv(x, w, groups=self.groups, **options)

    def bare(self, x: jax.Array, w: jax.Array, _: jax.Array) -> jax.Array:
        axes = "DHW"[-len(self.window) :]
        strides = [self.stride] * len(axes)
        options: dict[str, Any] = {
            "rhs_dilation": [self.dilation] * len(axes),
            "dimension_numbers": (f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        }
        if self.is_transposed:
            return lax.conv_transpose(x, w, strides, "SAME", **options)
        return lax.conv_general_dilated(
            x, w, strides, "SAME", feature_group_count=self.groups, **options
        )

    def plain(self, x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
        return jax.nn.silu(self.bare(x, w, bias) + bias)

    def case(self) -> Case:
        batch, *spatial, channels = self.image
        out = (n * self.stride if self.is_transposed else -(-n // self.stride) for n in spatial)
        kernel = (*self.window, channels // self.groups, self.features)
        weights = Input(kernel, scale=math.prod(kernel[:-1]) ** -0.5)
        return Case(
            self.name,
            (Input(self.image), weights, Input((self.features,))),
            self.ours,
            (self.plain,),
            result=Input((batch, *out, self.features)),
            beside={BARE: self.bare},
            compiles_alone=True,
        )


LAYERS = (
    Layer((256, 224, 224, 3), (7, 7), 64, stride=2),
    Layer((256, 56, 56, 64), (3, 3), 64),
    Layer((256, 14, 14, 256), (3, 3), 256),
    Layer((32, 64, 64, 320), (3, 3), 320),
    Layer((4, 512, 512, 128), (3, 3), 128),
    Layer((2, 16, 128, 128, 128), (3, 3, 3), 128),
    Layer((128, 56, 56, 96), (7, 7), 96, groups=96),
    Layer((8, 4096, 4096), (4,), 4096, groups=4096),
    Layer((256, 28, 28, 256), (3, 3), 256, groups=32),
    Layer((32, 64, 64, 256), (4, 4), 128, stride=2, is_transposed=True),
    Layer((32, 64, 64, 256), (3, 3), 256, dilation=2),
)

_FORWARD = tuple(layer.case() for layer in LAYERS)

SUITE = Suite(
    "Convolution with a bias and SiLU",
    (*_FORWARD, *(case.step() for case in _FORWARD)),
    backend="auto",
    memory_bound=False,
)
