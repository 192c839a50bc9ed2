"""Normalization, forward and as a training step."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck
from benchmarks import plain
from benchmarks.case import Backward, Case, Function, Suite, label
from benchmarks.plain import wide
from ck_jax.bench import Input, size_in_bytes

Shape = tuple[int, ...]

_WAYS: dict[str, tuple[Function, ...]] = {
    "rms": (plain.rms_by_division, plain.rms),
    "layer": (plain.layer, plain.layer_in_one_pass),
}


@dataclass(frozen=True)
class Norm:
    """A norm of `streams` tensors, the first of its inputs, into as many results."""

    name: str
    inputs: tuple[Input, ...]
    ours: Function
    plain: tuple[Function, ...]
    torch: Function | None = None
    streams: int = 1

    def forward(self) -> Case:
        name = f"{self.name}, forward"
        return Case(name, self.inputs, self.ours, self.plain, torch=self.torch)

    def step(self) -> Case:
        x = self.inputs[0]
        # The streams of a sum share one gradient, which XLA would copy in order to return it twice.
        backward = Backward((x,) * self.streams, frozen=tuple(range(1, self.streams)))
        # Forward, each stream in and out; backward, their cotangents, the saved input and dx.
        moved = (3 * self.streams + 2) * size_in_bytes([x])
        name = f"{self.name}, step"
        return replace(self.forward(), name=name, backward=backward, moved=moved)

    def both(self) -> tuple[Case, Case]:
        return self.forward(), self.step()


def _parameters(kind: str, shape: Shape, dtype: str) -> tuple[Input, ...]:
    gamma, beta = Input(shape, dtype, scale=0.1, mean=1.0), Input(shape, dtype, scale=0.1)
    return (gamma,) if kind == "rms" else (gamma, beta)


def _affine(y: jax.Array, gamma: jax.Array, beta: jax.Array | None = None) -> jax.Array:
    return y * gamma if beta is None else y * gamma + beta


def _ways(fn: Function, kind: str, dtype: str) -> tuple[Function, ...]:
    """Returns `fn` with each usual way to normalize as its first argument.

    Statistics need float32. What follows them may stay in it, or run in a narrower `dtype`.
    """

    def normalize(way: Function, then: str, x: jax.Array, *axis: Any) -> jax.Array:
        return way(wide(x), *axis).astype(then)

    choices = [(way, "float32") for way in _WAYS[kind]]
    if dtype != "float32":
        choices.append((_WAYS[kind][-1], dtype))
    return tuple(functools.partial(fn, functools.partial(normalize, *c)) for c in choices)


def _ck_norm(kind: str) -> Function:
    return ck.rms_norm if kind == "rms" else ck.layer_norm


def _torch_norm(kind: str, torch: Any, x: Any, *parameters: Any) -> Any:
    return getattr(torch.nn.functional, f"{kind}_norm")(x, x.shape[-1:], *parameters, eps=1e-5)


def simple(kind: str, shape: Shape, dtype: str = "bfloat16") -> Norm:
    return Norm(
        f"{kind} {label(shape, dtype)}",
        (Input(shape, dtype), *_parameters(kind, shape[-1:], dtype)),
        _ck_norm(kind),
        _ways(lambda way, x, *p: _affine(way(x), *p).astype(dtype), kind, dtype),
        functools.partial(_torch_norm, kind),
    )


def with_residual(kind: str, shape: Shape, dtype: str = "bfloat16") -> Norm:
    def in_jax(way: Function, x: jax.Array, residual: jax.Array, *p: jax.Array) -> Any:
        total = x + residual
        return _affine(way(total), *p).astype(dtype), total

    def in_torch(torch: Any, x: Any, residual: Any, *p: Any) -> Any:
        total = x + residual
        return _torch_norm(kind, torch, total, *p), total

    return Norm(
        f"add + {kind} {label(shape, dtype)}",
        (Input(shape, dtype), Input(shape, dtype), *_parameters(kind, shape[-1:], dtype)),
        lambda x, residual, *p: _ck_norm(kind)((x, residual), *p, return_input=True),
        _ways(in_jax, kind, dtype),
        in_torch,
        streams=2,
    )


def quantized(shape: Shape) -> Norm:
    fp8, largest = jnp.float8_e4m3fn, 448.0

    def ours(x: jax.Array, residual: jax.Array, gamma: jax.Array) -> Any:
        epilogue = functools.partial(ck.quantize, dtype=fp8)
        y, total = ck.rms_norm((x, residual), gamma, epilogue=epilogue, return_input=True)
        return y.values, y.scale, total

    def in_jax(way: Function, x: jax.Array, residual: jax.Array, gamma: jax.Array) -> Any:
        total = x + residual
        y = _affine(way(total), gamma)
        scale = wide(jnp.max(jnp.abs(y), -1, keepdims=True)) / largest
        return jnp.clip(y / scale, -largest, largest).astype(fp8), scale, total

    def in_torch(torch: Any, x: Any, residual: Any, gamma: Any) -> Any:
        total = x + residual
        y = _torch_norm("rms", torch, total, gamma).float()
        scale = y.abs().amax(-1, keepdim=True) / largest
        return (y / scale).clamp(-largest, largest).to(torch.float8_e4m3fn), scale, total

    inputs = with_residual("rms", shape).inputs
    ways = _ways(in_jax, "rms", "bfloat16")
    return Norm(f"add + rms + fp8 {label(shape)}", inputs, ours, ways, in_torch)


def modulate(y: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
    """A diffusion transformer's scale and shift, one of each for every sample."""
    return y * (1 + scale[:, None].astype(y.dtype)) + shift[:, None]


def modulated(shape: Shape, dtype: str = "bfloat16") -> Norm:
    per_sample = Input((shape[0], shape[-1]), dtype, scale=0.1)
    return Norm(
        f"layer + scale and shift {label(shape, dtype)}",
        (Input(shape, dtype), per_sample, per_sample),
        lambda x, *p: ck.layer_norm(x, epilogue=lambda y: modulate(y, *p)),
        _ways(lambda way, x, *p: modulate(way(x), *p).astype(dtype), "layer", dtype),
        lambda torch, x, a, b: _torch_norm("layer", torch, x) * (1 + a[:, None]) + b[:, None],
    )


def group(shape: Shape, dtype: str = "bfloat16", groups: int = 32, silu: bool = True) -> Norm:
    def in_jax(way: Function, x: jax.Array, *p: jax.Array) -> jax.Array:
        y = _affine(plain.group(x, groups, way), *p)
        return (jax.nn.silu(y) if silu else y).astype(dtype)

    def in_torch(torch: Any, x: Any, *p: Any) -> Any:
        y = torch.nn.functional.group_norm(x.movedim(-1, 1), groups, *p)
        return (torch.nn.functional.silu(y) if silu else y).movedim(1, -1)

    return Norm(
        f"group{' + SiLU' if silu else ''} {label(shape, dtype)}, {groups} groups",
        (Input(shape, dtype), *_parameters("layer", shape[-1:], dtype)),
        lambda x, *p: ck.group_norm(x, groups, *p, epilogue=jax.nn.silu if silu else None),
        _ways(in_jax, "layer", dtype),
        in_torch,
    )


def over_axes(name: str, shape: Shape, axis: tuple[int, ...]) -> Norm:
    """Batch or instance norm, channels last."""
    per_channel = (1,) * (len(shape) - 1) + shape[-1:]
    return Norm(
        f"{name} {label(shape)}",
        (Input(shape), *_parameters("layer", per_channel, "bfloat16")),
        functools.partial(ck.layer_norm, axis=axis),
        _ways(lambda way, x, *p: _affine(way(x, axis), *p).astype(x.dtype), "layer", "bfloat16"),
    )


def chain(norm: Norm, length: int, queued: int, rotates: bool) -> Case:
    def chained(fn: Function, x: jax.Array, *p: jax.Array) -> jax.Array:
        for _ in range(length):
            # In a model there is other work between two norms, so XLA must not merge them.
            x = jax.lax.optimization_barrier(fn(x, *p))
        return x

    x, *parameters = norm.inputs
    mode = "waiting for each" if queued == 1 else "pipelined"
    return Case(
        f"{length} times {norm.name}, {mode}, {'new' if rotates else 'same'} buffers",
        (x, *(replace(p, scale=0.01) for p in parameters)),  # their powers stay near 1
        functools.partial(chained, norm.ours),
        tuple(functools.partial(chained, way) for way in norm.plain[1:]),
        rotates=rotates,
        queued=queued,
    )


MAIN = Suite(
    "Normalization",
    (
        *simple("rms", (32768, 4096)).both(),
        *simple("rms", (524288, 128)).both(),
        *simple("rms", (4096, 32768)).both(),
        *simple("rms", (32, 4096)).both(),
        *simple("layer", (65536, 768)).both(),
        *simple("layer", (16384, 8192)).both(),
        *simple("layer", (32768, 1001)).both(),
        *with_residual("layer", (32768, 4096)).both(),
        *with_residual("rms", (32768, 4096)).both(),
        quantized((32768, 4096)).forward(),
        *modulated((64, 1024, 1152)).both(),
        *group((32, 64, 64, 320)).both(),
        *group((4, 512, 512, 128)).both(),
        *group((64, 16, 16, 1280)).both(),
    ),
)

_OTHERS = (
    simple("rms", (16384, 4096), "float32"),
    simple("layer", (32768, 768), "float32"),
    simple("layer", (32768, 1024), "float16"),
    simple("rms", (8192, 5120)),
    simple("rms", (1, 8192)),
    simple("layer", (1576, 768)),
    simple("layer", (1048576, 32)),
    simple("layer", (2097152, 7)),
    simple("rms", (1024, 50257)),
    simple("layer", (16, 4194304)),
    with_residual("rms", (2048, 7168)),
    with_residual("layer", (16384, 2048), "float32"),
    group((1, 128, 128, 512)),
    group((16, 32, 32, 640), "float32"),
    over_axes("batch", (64, 56, 56, 256), (0, 1, 2)),
    over_axes("instance", (8, 256, 256, 64), (1, 2)),
)

OTHER_SHAPES = Suite(
    "Normalization: other shapes and types, under auto",
    tuple(case.against_xla_only() for norm in _OTHERS for case in norm.both()),
    backend="auto",
)

CHAIN = Suite(
    "A chain of small norms, by wall time",
    tuple(
        chain(simple("rms", (32, 4096)), 100, queued, rotates)
        for rotates in (False, True)
        for queued in (20, 1)
    ),
    clock="wall",
    memory_bound=False,
)
