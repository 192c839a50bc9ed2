"""Trains GPT-2 on the bytes of Python's own manual, with and without `ck.fuse`.

Both runs start from the same parameters and see the same batches. A third, also without `ck.fuse`,
starts from parameters that differ by one rounding to bfloat16. It shows how far rounding alone
moves a curve.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import ck_jax as ck
from benchmarks.flax_models.common import DTYPE, cross_entropy
from benchmarks.flax_models.gpt2 import GPT2
from benchmarks.result import describe_machine

_ROWS = 6  # of the table


def _initial(path: Any, struct: Any, rng: np.random.Generator) -> np.ndarray:
    mean, deviation = {"scale": (1, 0), "bias": (0, 0)}.get(path[-1].key, (0, 0.02))
    return rng.normal(mean, deviation, struct.shape).astype(np.float32)


def _batches(steps: int, batch: int, length: int) -> np.ndarray:
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    starts = np.random.default_rng(1).integers(len(text) - length, size=(steps, batch, 1))
    return text[starts + np.arange(length + 1)]


def _trainer(loss: Callable[..., jax.Array], batches: np.ndarray) -> Callable[[Any], np.ndarray]:
    """Returns a function from the initial parameters to the loss at each step."""
    rate = optax.warmup_cosine_decay_schedule(0, 1e-3, len(batches) // 10, len(batches))
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate))

    @jax.jit
    def step(parameters: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(parameters, tokens)
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, value

    def train(parameters: Any) -> np.ndarray:
        state, losses = jax.jit(optimizer.init)(parameters), []
        for tokens in batches:
            parameters, state, value = step(parameters, state, tokens)
            losses.append(float(value))
        return np.array(losses)

    return train


def main(argv: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """Prints the mean loss of each stretch of steps, and returns the curves."""
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    sizes = {"steps": 300, "batch": 16, "length": 512, "width": 768, "heads": 12, "layers": 12}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{default} by default")
    size = parser.parse_args(argv)

    model = nnx.eval_shape(lambda: GPT2(size.width, size.heads, size.layers, 256, rngs=nnx.Rngs(0)))
    graph, shapes = nnx.split(model)
    draw = functools.partial(_initial, rng=np.random.default_rng(0))
    parameters = jax.tree.map_with_path(draw, nnx.to_pure_dict(shapes))
    rounded = jax.tree.map(lambda x: x.astype(DTYPE).astype(x.dtype), parameters)
    batches = _batches(size.steps, size.batch, size.length)

    def loss(parameters: Any, tokens: jax.Array) -> jax.Array:
        return cross_entropy(nnx.merge(graph, parameters)(tokens[:, :-1]), tokens[:, 1:])

    report = ck.explain(jax.value_and_grad(ck.fuse(loss)), parameters, batches[0])
    print(f"{describe_machine()}: a fused step has {len(report.kernels)} of our kernels.\n")
    plain = _trainer(loss, batches)
    curves = {
        "ck.fuse": _trainer(ck.fuse(loss), batches)(parameters),
        "plain JAX": plain(parameters),
        "plain JAX, from rounded parameters": plain(rounded),
    }
    print(f"| steps | {' | '.join(curves)} |\n| --- |{' ---: |' * len(curves)}")
    for steps in np.array_split(np.arange(size.steps), min(_ROWS, size.steps)):
        means = " | ".join(f"{curve[steps].mean():.4f}" for curve in curves.values())
        print(f"| {steps[0] + 1} to {steps[-1] + 1} | {means} |")
    return curves


if __name__ == "__main__":
    main()
