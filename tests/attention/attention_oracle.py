"""Attention and its gradients in NumPy's float64, and the check of `ck.attention` against them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from support import assert_close, f64, random_array, run

import ck_jax as ck


@dataclasses.dataclass(frozen=True)
class Case:
    """`score` takes the scores and then `arrays`, which are shapes, named by B, H, T and S."""

    batch: int = 2
    queries: int = 70
    keys: int = 70
    heads: int = 2
    groups: int | None = None
    width: int = 32
    value_width: int | None = None
    dtype: str = "bfloat16"
    score: Callable | None = None
    arrays: tuple = ()
    mask: Callable | None = None  # gives an array or a function, from the case
    options: dict = dataclasses.field(default_factory=dict)

    @property
    def scores(self):
        return self.batch, self.heads, self.queries, self.keys

    def inputs(self):
        """q, k, v and the arrays that `score` closes over."""
        sizes = dict(zip("BHTS", self.scores, strict=True), L=self.queries + self.keys)
        of_keys = self.batch, self.keys, self.groups or self.heads
        shapes = [
            (self.batch, self.queries, self.heads, self.width),
            (*of_keys, self.width),
            (*of_keys, self.value_width or self.width),
        ]
        own = [random_array(shape, self.dtype, seed) for seed, shape in enumerate(shapes)]
        wide = "float64" if self.dtype == "float64" else "float32"
        captured = ([sizes.get(n, n) for n in shape] for shape in self.arrays)
        return own + [random_array(shape, wide, seed) for seed, shape in enumerate(captured, 3)]

    def attend(self, q, k, v, *arrays):
        options = {"precision": "highest", "return_logsumexp": True, **self.options}
        if options.get("dropout_rate"):
            options["dropout_key"] = jax.random.key(7)
        score = self.score and (lambda s: self.score(s, *arrays))
        return ck.attention(q, k, v, score=score, mask=self.mask and self.mask(self), **options)

    def step(self, cotangents, *inputs):
        results, pull = jax.vjp(self.attend, *inputs)
        return *results, *pull(cotangents)

    def cotangents(self):
        out = self.batch, self.queries, self.heads, self.value_width or self.width
        wide = "float64" if self.dtype == "float64" else "float32"
        d_out = random_array(out, self.dtype, 20).astype(self.options.get("out_dtype", self.dtype))
        return d_out, random_array(out[:3], wide, 21)

    def visible(self):
        i, j = np.arange(self.queries)[:, None], np.arange(self.keys)[None]
        mask = self.mask(self) if self.mask else True
        mask = np.asarray(mask(i, j) if callable(mask) else mask)
        return np.broadcast_to(mask & ((i >= j) | (not self.options.get("is_causal"))), self.scores)

    def kept(self):
        """Reads dropout's choices off XLA's outputs, for equal scores and one-hot values."""
        if not (rate := self.options.get("dropout_rate")):
            return 1.0
        q, k = (np.zeros((self.batch, n, self.heads, 1), np.float32) for n in self.scores[2:])
        v = k + np.eye(self.keys, dtype=np.float32)[:, None]
        with ck.backend("xla"):
            out = ck.attention(q, k, v, dropout_rate=rate, dropout_key=jax.random.key(7))
        return (np.asarray(out).swapaxes(1, 2) != 0) / (1 - rate)


def expected(case, inputs, cotangents):
    """Yields each result of `Case.step`, with the root of the sum of the squares of its terms."""
    (q, k, v, *arrays), (d_out, d_lse) = f64(inputs), f64(cotangents)
    group = case.heads // k.shape[2]
    q, d_out = q.swapaxes(1, 2), d_out.swapaxes(1, 2)
    k, v = (np.repeat(x, group, 2).swapaxes(1, 2) for x in (k, v))
    scale, visible = case.options.get("scale", case.width**-0.5), case.visible()
    scores, pull = _score_and_derivative(case, scale * q @ k.mT, arrays)
    scores = np.where(visible, scores, -np.inf)
    highest = scores.max(-1, keepdims=True)
    p = np.exp(scores - np.where(np.isinf(highest), 0, highest))
    weight = p.sum(-1, keepdims=True)
    p, sees, kept = p / np.where(weight, weight, 1), weight != 0, case.kept()

    def product(a, b, size_of_a=None):
        return a @ b, np.sqrt((a if size_of_a is None else size_of_a) ** 2 @ b**2)

    def by_token(pair, group=1, factor=1):
        value, size = (
            x.swapaxes(1, 2).reshape(case.batch, x.shape[2], -1, group, x.shape[3]) for x in pair
        )
        return factor * value.sum(3), abs(factor) * np.sqrt((size**2).sum(3))

    out, out_size = product(p * kept, v)
    yield by_token((out, out_size))
    with np.errstate(divide="ignore"):
        yield (highest + np.log(weight))[..., 0].swapaxes(1, 2), None
    d_p, d_p_size = product(d_out, v.mT)
    delta = (d_out * out).sum(-1, keepdims=True) - np.where(
        sees, d_lse.swapaxes(1, 2)[..., None], 0
    )
    delta_size = np.sqrt((d_out**2 * (out**2 + out_size**2)).sum(-1, keepdims=True))
    size = p * ((abs(d_p) + d_p_size) * kept + abs(delta) + delta_size)
    d_s, *of_arrays = pull(p * (d_p * kept - delta))
    d_s, d_s_size = (np.where(visible, x, 0) for x in (d_s, pull(size)[0]))
    yield by_token(product(d_s, k, d_s_size), factor=scale)
    yield by_token(product(d_s.mT, q, d_s_size.mT), group, scale)
    yield by_token(product((p * kept).mT, d_out), group)
    # Sums of the terms with random signs have about that root's size.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (8 if arrays else 0, *size.shape))
    draws = zip(*(pull(size * own)[1:] for own in signs), strict=True)
    for gradient, sums in zip(of_arrays, draws, strict=True):
        yield gradient, 2 * np.abs(sums).max(0) + np.abs(gradient)


def _score_and_derivative(case, scaled, arrays):
    if case.score is None:
        return scaled, lambda cotangent: [cotangent]

    @jax.jit
    def both(cotangent, *args):
        scores, pull = jax.vjp(lambda *xs: jnp.broadcast_to(case.score(*xs), scaled.shape), *args)
        return scores, pull(cotangent)

    def run(cotangent):
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            return f64(both(cotangent, scaled, *arrays))

    return run(scaled)[0], lambda cotangent: run(cotangent)[1]


def run_and_check(case, *, gradients=True, calls=None):
    """Runs the case under the current backend. There must be `calls` custom calls, or else some."""
    if gradients:
        check(case, run(case.step, case.cotangents(), *case.inputs(), calls=calls))
    else:
        check(case, run(case.attend, *case.inputs(), calls=calls))


def check(case, actual, inputs=None, cotangents=None):
    """`actual` are the first results of `Case.step`."""
    inputs = case.inputs() if inputs is None else inputs
    rounds_to_tf32 = case.dtype == "float32" and case.options.get("precision", "highest") is None
    wide = jnp.finfo("float64" if case.dtype == "float64" else "float32").eps
    # An error in a score is a relative one in its probability, and scores may be in the hundreds.
    of_scores = 2**-8 if rounds_to_tf32 else 256 * float(wide)
    relative = 2 * float(jnp.finfo(case.dtype).eps) + of_scores
    names = "out", "logsumexp", "d_q", "d_k", "d_v", *map(str, case.arrays)
    wanted = expected(case, inputs, cotangents or case.cotangents())
    for name, y, (value, size) in zip(names, actual, wanted, strict=False):
        assert_close(y, value, atol=of_scores if size is None else relative * size, what=name)
