"""Mixtures of experts: one grouped product, a SwiGLU layer, and the layer's step.

A name gives tokens x D x hidden, then the experts that a token takes and how many there are. The
rival in plain JAX pads the groups to tiles, which is many times faster than `lax.ragged_dot`.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import ck_jax as ck
from benchmarks.case import Backward, Case, Function, Suite, label
from benchmarks.result import BARE
from ck_jax.bench import Input


@dataclass(frozen=True)
class Experts:
    tokens: int
    width: int
    hidden: int
    count: int
    top: int
    crowded: bool = False  # whether one expert gets 95% of the rows
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        shape = label((self.tokens, self.width, self.hidden), self.dtype)
        return f"{shape}, {self.top} of {self.count}{', crowded' * self.crowded}"

    @functools.cached_property
    def choices(self) -> np.ndarray:
        """The experts' popularity is log-normal: the busiest of 128 gets three times the mean."""
        rng = np.random.default_rng(0)
        scores = rng.gumbel(size=(self.tokens, self.count)) + rng.normal(0, 0.5, self.count)
        chosen = np.argsort(-scores)[:, : self.top].astype(np.int32)
        return chosen * (rng.random(chosen.shape) > 0.95) if self.crowded else chosen

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.choices.ravel(), minlength=self.count).astype(np.int32)

    def weights(self, inputs: int, outputs: int) -> Input:
        return Input((self.count, inputs, outputs), self.dtype, scale=inputs**-0.5)


def _given(routing: np.ndarray) -> Input:
    return Input(routing.shape, "int32", values=tuple(routing.ravel().tolist()))


def product(shape: Experts) -> Case:
    """Returns the first product alone, on rows that are sorted already."""
    rows = Input((shape.tokens * shape.top, shape.width), shape.dtype)
    return Case(
        f"{shape}: product",
        (rows, shape.weights(shape.width, shape.hidden), _given(shape.sizes)),
        ck.grouped_gemm,
        (_tiled_dot,),
        beside={BARE: lambda a, b, _: a.reshape(shape.count, -1, shape.width) @ b},
        on_request={"lax": lax.ragged_dot},
        torch=_torch_product,
    )


def layer(shape: Experts) -> Case:
    """Returns the layer, with its sort, its gather and its sum."""
    x = Input((shape.tokens, shape.width), shape.dtype)
    w_in = shape.weights(shape.width, shape.hidden)
    gates = Input(shape.choices.shape, "float32", scale=0.1 / shape.top, mean=1 / shape.top)
    return Case(
        f"{shape}: layer",
        (x, w_in, w_in, shape.weights(shape.hidden, shape.width), gates, _given(shape.choices)),
        _layer,
        (functools.partial(_plain_layer, _tiled_dot),),
        x,
        moved=int((shape.sizes > 0).sum()) * 3 * shape.width * shape.hidden * 2,
        on_request={"lax": functools.partial(_plain_layer, lax.ragged_dot)},
        torch=_torch_layer,
        is_deep=True,
    )


def step(shape: Experts) -> Case:
    """Returns the layer's step. `lax.ragged_dot` would keep copies of all rows for each expert."""
    case = layer(shape)
    backward = Backward(case.inputs[:1], frozen=(len(case.inputs) - 1,))
    return replace(case, name=f"{shape}: step", backward=backward, on_request={})


def _layer(x: Any, w_gate: Any, w_up: Any, w_out: Any, gates: Any, experts: Any) -> jax.Array:
    return ck.moe(x, (w_gate, w_up), w_out, experts, gates, activation=_swiglu)


def _tiled_dot(a: jax.Array, b: jax.Array, sizes: jax.Array) -> jax.Array:
    """Multiplies tiles of a group's mean height, of which there are at most twice as many."""
    rows, height = len(a), -(-len(a) // len(b))
    tiles, counts = min(2 * len(b), rows), -(-sizes // height)
    shifts = (counts.cumsum() - counts) * height - (sizes.cumsum() - sizes)
    places = jnp.arange(rows) + jnp.repeat(shifts, sizes, total_repeat_length=rows)
    padded = jnp.zeros((tiles * height, a.shape[1]), a.dtype).at[places].set(a, unique_indices=True)
    owners = jnp.repeat(jnp.arange(len(b)), counts, total_repeat_length=tiles)
    y = padded.reshape(tiles, height, -1) @ b[owners]
    return y.reshape(tiles * height, -1).at[places].get(unique_indices=True)


def _plain_layer(
    dot: Function, x: Any, w_gate: Any, w_up: Any, w_out: Any, gates: Any, experts: Any
) -> jax.Array:
    order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=len(w_out))
    rows = x[order // gates.shape[1]]
    hidden = _swiglu(dot(rows, w_gate, sizes), dot(rows, w_up, sizes))
    y = dot(hidden, w_out, sizes)[jnp.argsort(order)].reshape(*gates.shape, -1)
    return (y * gates[..., None]).sum(1).astype(x.dtype)


def _torch_product(torch: Any, a: Any, b: Any, sizes: Any) -> Any:
    return torch.nn.functional.grouped_mm(a, b, offs=sizes.cumsum(0, dtype=torch.int32))


def _torch_layer(
    torch: Any, x: Any, w_gate: Any, w_up: Any, w_out: Any, gates: Any, experts: Any
) -> Any:
    of_rows, order = experts.ravel().sort()
    numbers = torch.arange(len(w_out), device=x.device, dtype=experts.dtype)
    ends = torch.searchsorted(of_rows, numbers, right=True, out_int32=True)
    times = functools.partial(torch.nn.functional.grouped_mm, offs=ends)
    rows = x[order // gates.shape[1]]
    y = times(torch.nn.functional.silu(times(rows, w_gate)) * times(rows, w_up), w_out)
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (y[slots].view(*gates.shape, -1) * gates[..., None]).sum(1).to(x.dtype)


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


_FINE = Experts(8192, 2048, 768, 128, 8)
_CROWDED = replace(_FINE, crowded=True)
_SHAPES = (_FINE, Experts(16384, 2048, 1024, 64, 8), Experts(8192, 4096, 14336, 8, 2))

SUITE = Suite(
    "Mixtures of experts",
    (
        *(form(shape) for shape in _SHAPES for form in (product, layer, step)),
        *(replace(form(_CROWDED), on_request={}) for form in (product, layer, step)),
    ),
    memory_bound=False,
)
DECODING = Suite(
    "Mixtures of experts on few tokens",
    tuple(layer(replace(_FINE, tokens=tokens)) for tokens in (1, 16, 256)),
)
