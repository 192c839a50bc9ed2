"""Trains a small residual classifier on all devices, beside the same model in plain JAX.

`python examples/train.py`; on a CPU, set JAX_NUM_CPU_DEVICES=4 to have several devices. The batch
is sharded and the parameters are not, so each device runs the kernels on its own rows.
The model is so small that a CPU runs it in XLA, unless CK_JAX_BACKEND=kernel is set.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import ck_jax as ck

WIDTH, HIDDEN, DEPTH, CLASSES, ROWS_PER_DEVICE, LEARNING_RATE = 32, 64, 2, 8, 32, 0.1

Tree = dict[str, Any]
Block = Callable[[Tree, jax.Array], jax.Array]


def fused_block(p: Tree, x: jax.Array) -> jax.Array:
    # With the residual taken from the norm, the norm's backward kernel adds x's two gradients.
    h, x = ck.layer_norm(x, p["gamma"], p["beta"], return_input=True)
    return ck.mlp(h, p["up"], p["down"], activation=lambda y: jax.nn.gelu(y + p["bias"]), add_to=x)


def plain_block(p: Tree, x: jax.Array) -> jax.Array:
    h = jax.nn.standardize(x) * p["gamma"] + p["beta"]
    return x + jax.nn.gelu(h @ p["up"] + p["bias"]) @ p["down"]


def initial_parameters(rng: np.random.Generator) -> Tree:
    def block() -> Tree:
        return {
            "gamma": np.ones(WIDTH),
            "beta": np.zeros(WIDTH),
            "up": rng.normal(0, WIDTH**-0.5, (WIDTH, HIDDEN)),
            "bias": np.zeros(HIDDEN),
            "down": rng.normal(0, HIDDEN**-0.5, (HIDDEN, WIDTH)),
        }

    return {"blocks": [block() for _ in range(DEPTH)], "head": np.zeros((WIDTH, CLASSES))}


def batch(rng: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Random rows, each labelled by which of its first features is the largest."""
    x = rng.normal(size=(rows, WIDTH))
    return x, np.eye(CLASSES)[x[:, :CLASSES].argmax(1)]


def loss(block: Block, params: Tree, x: jax.Array, labels: jax.Array) -> jax.Array:
    for p in params["blocks"]:
        x = block(p, x)
    return -jnp.mean(jnp.sum(labels * jax.nn.log_softmax(x @ params["head"]), 1))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def step(block: Block, params: Tree, x: jax.Array, labels: jax.Array) -> tuple[Tree, jax.Array]:
    value, gradients = jax.value_and_grad(loss, 1)(block, params, x, labels)
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, params, gradients), value


def train(block: Block, steps: int) -> list[float]:
    """The loss at each step. Every run sees the same data."""
    rng, losses = np.random.default_rng(0), []
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        params = jax.device_put(initial_parameters(rng), P())
        for _ in range(steps):
            x, labels = jax.device_put(batch(rng, ROWS_PER_DEVICE * mesh.size), P("data"))
            params, value = step(block, params, x, labels)
            losses.append(float(value))
    return losses


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args(argv).steps
    fused, plain = train(fused_block, steps), train(plain_block, steps)
    print(f"Devices: {jax.device_count()}\nstep   ck_jax  plain JAX")
    for i in range(0, steps, max(steps // 10, 1)):
        print(f"{i:4}  {fused[i]:7.4f}  {plain[i]:9.4f}")


if __name__ == "__main__":
    main()
