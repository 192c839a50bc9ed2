"""Keys that a finite filling hides still count for a query whose visible scores are as low."""

import contextlib
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_checks import references_for_kernels
from support import emulate, gpu_sweep, has_gpu, random_array

import ck_jax as ck
from ck_jax._ops.attention import cudnn
from ck_jax._ops.attention.operation import Attention

B, H, G, D = 2, 4, 2, 16
LARGE = 2.0**15
LOWEST = float(np.finfo("float32").min)


@dataclass(frozen=True)
class Layer:
    """Causal attention. Three queries' products are all -LARGE**2 or lower, in the last feature."""

    dtype: str = "float32"
    queries: int = 70
    keys: int = 70
    filling: float = -(LARGE**2)
    is_padded: bool = False  # on the left, so that some queries see no key
    has_dropout: bool = False

    def arguments(self):
        sizes = (self.queries, H), (self.keys, G), (self.keys, G)
        q, k, v = (np.array(random_array((B, *size, D), seed=i)) for i, size in enumerate(sizes))
        q[..., -1], k[..., -1] = 0, LARGE
        # The first ties with the filling, and the last may have no hidden key.
        for place, factor in ((0, 3, 1), 1), ((1, 20, 2), 2), ((1, -1, 0), 2):
            q[place] = -factor * LARGE * np.eye(D)[-1]
        return [jnp.asarray(x, self.dtype) for x in (q, k, v)]

    def __call__(self, q, k, v):
        k, v = (jnp.repeat(x, H // G, 2) for x in (k, v))
        product = partial(jnp.einsum, precision="highest")
        wide = jnp.promote_types(q.dtype, "float32")
        scores = product("bthd,bshd->bhts", q, k, preferred_element_type=wide)
        visible = jnp.tri(self.queries, self.keys, dtype=bool)
        if self.is_padded:
            visible &= np.arange(self.keys) >= np.array([0, 3]).reshape(B, 1, 1, 1)
        weights = jax.nn.softmax(jnp.where(visible, scores, self.filling))
        if self.has_dropout:
            kept = np.random.default_rng(0).random(weights.shape) < 0.75
            weights = jnp.where(kept, weights / 0.75, 0)
        return product("bhts,bshd->bthd", weights.astype(v.dtype), v)


def step(fn, *args):
    y, pull = jax.vjp(fn, *args)
    return y, *pull(jnp.asarray(random_array(y.shape, "bfloat16", seed=3), y.dtype))


def assert_as_in_float64(layer, run=step, args=None):
    args = args or layer.arguments()
    fused = jax.jit(partial(run, ck.fuse(layer))).trace(*args)
    assert "ck_attention" in str(fused.jaxpr)
    actual = fused.lower().compile()(*args)
    with jax.enable_x64():
        expected = jax.jit(partial(run, layer))(*(np.float64(x) for x in args))
    error = 2**-14 if layer.dtype == "float32" else 2**-4
    for y, z in zip(actual, expected, strict=True):
        # The last feature's gradients are rounding errors times LARGE.
        np.testing.assert_allclose(np.float64(y)[..., :-1], z[..., :-1], rtol=error, atol=error)


KINDS = {"causal": {}, "padded": {"is_padded": True}, "dropout": {"has_dropout": True}}


@pytest.mark.parametrize(
    ("dtype", "kind", "keys"),
    gpu_sweep([("float32", "dropout", 70)], ("float32", "bfloat16"), KINDS, (70, 300, 2048)),
)
def test_the_kernels_weigh_them(dtype, kind, keys):
    assert_as_in_float64(Layer(dtype, keys=keys, **KINDS[kind]))


def test_hopper_s_kernels_weigh_them():
    with contextlib.nullcontext() if has_gpu() else emulate("sm_90"):
        assert_as_in_float64(Layer("bfloat16", is_padded=True))


def test_the_tiled_loop_weighs_each_once():
    with references_for_kernels():
        assert_as_in_float64(Layer(queries=301, keys=601, is_padded=True))


def test_forward_mode_weighs_them():
    def pushed(fn, q, k, v):
        return jax.jvp(partial(fn, q, k), [v], [jnp.flip(v, 1)])

    with references_for_kernels():
        assert_as_in_float64(Layer(), pushed)


def test_products_of_minus_infinity_leave_them_all_the_weight():
    layer = Layer(filling=LOWEST, has_dropout=True)
    q, k, v = layer.arguments()
    args = [q.at[0, 3, 1, -1].set(-jnp.inf), k, v]
    assert_as_in_float64(layer, lambda fn, q, k, v: step(partial(fn, q, k), v), args)


def test_a_row_of_nans_stays_nan():
    layer = Layer(has_dropout=True)
    q, k, v = layer.arguments()
    assert_as_in_float64(layer, lambda fn, *xs: [fn(*xs)], [q.at[0, 5, 1].set(jnp.nan), k, v])


def test_a_pass_in_cudnn_is_run_again_for_them(monkeypatch):
    """JAX's own attention stands in for cuDNN's."""

    def attend(q, k, v, *, scale, **_):
        options = {"scale": scale, "is_causal": True, "return_residual": True}
        out, logsumexp = jax.nn.dot_product_attention(q, k, v, **options)
        return out, logsumexp.mT

    monkeypatch.setattr(cudnn, "cudnn_attention", attend)
    reference = Attention.reference
    monkeypatch.setattr(
        Attention,
        "reference",
        lambda self, *xs: cudnn.run(self.spec, partial(reference, self), *xs),
    )
    with references_for_kernels(), jax.default_matmul_precision("highest"):
        assert_as_in_float64(Layer(queries=66, keys=66))
