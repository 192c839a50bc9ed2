"""Random functions for an op to fuse: mostly elementwise, with steps that confuse axes.

Every axis has one length, so a misplaced step still fits, and gives wrong values.
"""

import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

N = 4


@jax.custom_jvp
def steep(x):
    return jnp.sin(x)


steep.defjvp(lambda xs, ts: (steep(*xs), 3 * xs[0] * ts[0]))


@jax.custom_vjp
def crossed(x):
    """Elementwise, with a backward that is not."""
    return 2 * x


crossed.defvjp(lambda x: (2 * x, x), lambda x, g: (jnp.flip(g * x) + g.sum(),))


def axis_of(x, rng):
    return rng.randrange(x.ndim) if x.ndim else ()


def along_an_axis(step):
    return lambda x, rng: step(x, axis_of(x, rng)) if x.ndim else x


UNARY = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "square": jnp.square,
    "affine": lambda x: 0.5 * x - 1,
    "stop_gradient": lambda x: x * lax.stop_gradient(x),
    "custom_jvp": steep,
    "custom_vjp": crossed,
    "checkpoint": jax.checkpoint(jnp.cos),
    "through an int": lambda x: x + (3 * x).astype(jnp.int32),
    "ones_like": jnp.ones_like,
}
BINARY = {
    "add": jnp.add,
    "multiply": jnp.multiply,
    "subtract": jnp.subtract,
    "where": lambda x, y: jnp.where(x > 0.1, x, y),
    "divide": lambda x, y: x / (2 + jnp.sin(y)),
}
LAYOUT = {
    "transpose": lambda x, rng: x.transpose(rng.sample(range(x.ndim), x.ndim)),
    "expand": lambda x, rng: jnp.expand_dims(x, rng.randint(0, x.ndim)) if x.ndim < 4 else x,
    "squeeze": lambda x, _: x.squeeze(),
    "shuffled reshape": lambda x, rng: x.reshape(rng.sample(x.shape, x.ndim)),
    "through flat": lambda x, _: jnp.sin(x.ravel()).reshape(x.shape),
    "broadcast": lambda x, _: jnp.broadcast_to(x, (N,) * x.ndim),
    "sum": lambda x, rng: x.sum(axis_of(x, rng), keepdims=rng.random() < 0.5),
    "mean of rows": lambda x, rng: x.mean(-1, keepdims=rng.random() < 0.5) if x.ndim else x,
    "logsumexp": along_an_axis(lambda x, axis: jax.nn.logsumexp(x, axis, keepdims=True)),
    "first": along_an_axis(lambda x, axis: lax.index_in_dim(x, 0, axis)),
    "cumsum": along_an_axis(jnp.cumsum),
}


def random_shape(rng, rank=3):
    return tuple(rng.choice((1, N, N)) for _ in range(rng.randint(0, rank)))


@dataclass(frozen=True)
class RandomFunction:
    """Its steps each append a value to its arguments, and it returns some of those."""

    steps: tuple  # of (name, the positions of the inputs, a seed)
    results: tuple

    @classmethod
    def draw(cls, rng, arguments, results, tables=(UNARY, BINARY, BINARY, LAYOUT)):
        steps = []
        for count in range(arguments, arguments + rng.randint(1, 7)):
            latest = 0 if count == arguments else count - 1
            first = latest if rng.random() < 0.6 else rng.randrange(count)
            name = rng.choice(list(rng.choice(tables)))
            steps.append((name, (first, rng.randrange(count)), rng.randrange(1000)))
        last = arguments + len(steps) - 1
        return cls(tuple(steps), (last, *(rng.randint(0, last) for _ in range(results - 1))))

    def __call__(self, *args):
        values = list(args)
        for name, inputs, seed in self.steps:
            x, y = (values[k] for k in inputs)
            if name in LAYOUT:
                values.append(LAYOUT[name](x, random.Random(seed)))
            else:
                values.append(UNARY[name](x) if name in UNARY else BINARY[name](x, y))
        return [values[k] for k in self.results]
