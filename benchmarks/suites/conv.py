"""Convolutions with "SAME" padding: by default with a bias and SiLU, and with channels last."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

import ck_jax as ck
from benchmarks.case import Case, Function, Suite, label
from benchmarks.result import BARE
from benchmarks.suites.gemm import EPILOGUES
from ck_jax.bench import Input

_USUAL_EPILOGUE = "bias + SiLU"


@dataclass(frozen=True)
class Layer:
    image: tuple[int, ...]  # with channels last, however it is stored
    window: tuple[int, ...]
    features: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    is_transposed: bool = False
    channels_first: bool = False
    epilogue: str = _USUAL_EPILOGUE
    dtype: str = "bfloat16"

    @property
    def name(self) -> str:
        grouping = "depthwise" if self.groups == self.features else f"{self.groups} groups"
        traits = {
            "transposed": self.is_transposed,
            f"stride {self.stride}": self.stride > 1,
            f"dilation {self.dilation}": self.dilation > 1,
            grouping: self.groups > 1,
            "channels first": self.channels_first,
            self.epilogue: self.epilogue != _USUAL_EPILOGUE,
        }
        own = [trait for trait, holds in traits.items() if holds]
        shapes = label(self.image, self.dtype), label(self.window)
        return ", ".join([*shapes, *own, f"{self.features} out"])

    @property
    def output(self) -> tuple[int, ...]:
        batch, *spatial, _ = self.image
        out = (n * self.stride if self.is_transposed else -(-n // self.stride) for n in spatial)
        return batch, *out, self.features

    @property
    def flops(self) -> int:
        pixels = math.prod((self.image if self.is_transposed else self.output)[:-1])
        return 2 * pixels * math.prod(self.window) * self.image[-1] // self.groups * self.features

    def ours(self, x: jax.Array, w: jax.Array, *operands: jax.Array) -> jax.Array:
        options: dict[str, Any] = {
            "strides": self.stride,
            "dilation": self.dilation,
            "padding": "SAME",
            "channels_first": self.channels_first,
            "epilogue": lambda y: EPILOGUES[self.epilogue].ways[0](y, *operands),
        }
        if self.is_transposed:
            return ck.conv_transpose(x, w, **options)
        return ck.conv(x, w, groups=self.groups, **options)

    def bare(self, x: jax.Array, w: jax.Array, *_: jax.Array) -> jax.Array:
        axes = "DHW"[-len(self.window) :]
        image, kernel = (
            (f"NC{axes}", f"OI{axes}") if self.channels_first else (f"N{axes}C", f"{axes}IO")
        )
        strides = [self.stride] * len(axes)
        options: dict[str, Any] = {
            "rhs_dilation": [self.dilation] * len(axes),
            "dimension_numbers": (image, kernel, image),
        }
        if self.is_transposed:
            return lax.conv_transpose(x, w, strides, "SAME", **options)
        return lax.conv_general_dilated(
            x, w, strides, "SAME", feature_group_count=self.groups, **options
        )

    def plain(self, way: Function, x: jax.Array, w: jax.Array, *operands: jax.Array) -> Any:
        return way(self.bare(x, w), *operands)

    def _activations(self, shape: tuple[int, ...]) -> Input:
        batch, *spatial, channels = shape
        return Input((batch, channels, *spatial) if self.channels_first else shape, self.dtype)

    def case(self) -> Case:
        depth, epilogue = self.image[-1] // self.groups, EPILOGUES[self.epilogue]
        if self.channels_first:
            kernel = (self.features, depth, *self.window)
            bias = (self.features, *[1] * len(self.window))
        else:
            kernel, bias = (*self.window, depth, self.features), (self.features,)
        weights = Input(kernel, self.dtype, scale=(depth * math.prod(self.window)) ** -0.5)
        result = self._activations(self.output)
        operands = {"bias": Input(bias, self.dtype), "residual": result}
        return Case(
            self.name,
            (self._activations(self.image), weights, *(operands[x] for x in epilogue.operands)),
            self.ours,
            tuple(functools.partial(self.plain, way) for way in epilogue.ways),
            result,
            has_kink=epilogue.has_kink,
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
