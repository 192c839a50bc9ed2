"""`linear_cross_entropy`: its checks, and the loss as a function of each row's statistics."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from ck_jax import _backend
from ck_jax._backend import Backend
from ck_jax._ops import arguments
from ck_jax._ops.gemm import layer
from ck_jax._ops.gemm.operands import Product, product
from ck_jax._ops.loss import statistics
from ck_jax._ops.loss.passes import Coefficients
from ck_jax._ops.loss.pointwise import separated, spread_like
from ck_jax._ops.loss.products import Head, Statistics, below_peak, statistics_of
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._ops.staging import staged
from ck_jax._programs.dtypes import is_float
from ck_jax._programs.reducers import finite_or_zero
from ck_jax._programs.shards import entries, following, resharded
from ck_jax._programs.trace import Traced, trace
from ck_jax._rules.sharding import mesh_of

_FEW_LOGITS = 2**22
_NOT_POINTWISE = (
    "linear_cross_entropy: the epilogue does not work element by element, or has a custom_vjp, "
    "so the logits are computed all at once. Use arithmetic, jnp.where and jnp.arange instead."
)


@staged("x", "w", "labels", "weights")
def linear_cross_entropy(
    x: Any,
    w: Any,
    labels: Any,
    *,
    transpose_w: bool = False,
    epilogue: Callable[[jax.Array], jax.Array] | None = None,
    weights: Any = None,
    reduction: str | None = "mean",
    label_smoothing: Any = 0.0,
    z_loss: Any = 0.0,
    dtype: Any = None,
    precision: Any = None,
) -> jax.Array:
    """The softmax cross-entropy of `epilogue(x @ w)`, whose logits never exist whole.

    The result has the accumulate type: float32, or float64 if the product has that.

    Args:
        x: the tokens' features, `(..., D)`.
        w: the classes' weights, `(D, V)`: an array, or a frozen `Quantized`.
        labels: integers, `(...)`. A negative one gives its token the weight 0; V or more gives NaN.
        transpose_w: whether `w` is stored as `(V, D)`, as a tied embedding is.
        epilogue: turns the unrounded product, `(..., V)`, into the logits: a bias, a temperature,
            a soft cap. What it closes over is differentiated.
        weights: multiply the tokens' losses, and broadcast to the shape of `labels`.
        reduction: "sum"; "mean", which divides that by the sum of the weights, and gives 0 if that
            is 0; or None for each token's loss, whose gradients take one more product.
        label_smoothing: the share of the target, from 0 to 1, that is spread over all classes.
        z_loss: adds this times the squared log-sum-exp to each token's loss.
        dtype: the float type that `x` and `w` are cast to first, as in `gemm`.
        precision: how float32 is multiplied, as in `gemm`.
    """
    backend = _backend.current()
    if not (reduction is None or (isinstance(reduction, str) and reduction in ("mean", "sum"))):
        raise ValueError(f"reduction is {reduction!r}; give 'mean', 'sum' or None.")
    transpose_w = arguments.flag(transpose_w, "transpose_w")
    epilogue = arguments.function(epilogue, "epilogue")
    smoothing = _checked_scalar(label_smoothing, "label_smoothing", 1)
    z_loss = _checked_scalar(z_loss, "z_loss", math.inf)
    x, w = _checked_matrices(x, w, dtype)
    (values, *scaling), tree = jax.tree.flatten(w)
    x, values = statistics.placed(x, jnp.asarray(values), transpose_w)
    w = jax.tree.unflatten(tree, [values, *scaling])
    backend = _for_size(backend, math.prod(x.shape[:-1]) * values.shape[0 if transpose_w else 1])
    options = {"transpose_b": transpose_w, "dtype": dtype, "precision": precision}
    bare = product(x, w, backend, names=("x", "w"), **options)
    wide, of_tokens = bare.spec.accumulate, entries(jax.typeof(x))[:-1]
    labels = resharded(
        _checked_labels(labels, x.shape[:-1]), of_tokens, jax.typeof(x).sharding.mesh
    )
    weights = jnp.where(labels < 0, 0, _checked_weights(weights, labels, wide))

    # Scales that are constant along D join the epilogue, whose arrays the chunks know how to take.
    (scales,), bare = bare.scales, replace(bare, scales=[[]])

    def logits_of(accumulator: jax.Array) -> jax.Array:
        for scale in scales:
            own = lax.squeeze(scale, range(scale.ndim - accumulator.ndim))
            accumulator = accumulator * following(own, accumulator).astype(wide)
        logits = accumulator if epilogue is None else epilogue(accumulator)
        return _checked_logits(logits, labels.shape).astype(wide)

    traced = trace(logits_of, _product_type(x, values, bare))
    classes, has_mean = traced.function.outputs[0].shape[-1], smoothing is not None
    call = _call(traced, bare, backend, x, w, labels, has_mean)
    if reduction == "mean":
        count = weights.sum()
        weights = jnp.where(count == 0, 0, weights / jnp.where(count == 0, 1, count))
    zero: Any = 0
    if call is None:
        rows = _all_at_once(traced, bare, backend, labels, has_mean)
    elif reduction is None:
        rows = statistics.per_token(*call)
    else:
        _, rows, zero = statistics.for_a_sum(*call, _coefficients(weights, smoothing, z_loss))
    losses = _losses(rows, labels, classes, smoothing, z_loss) * weights
    return losses if reduction is None else losses.sum() + zero


def _for_size(backend: Backend, logits: Any) -> Backend:
    """Leaves a GPU's smallest losses to XLA. 4096x512x1000 takes it 22 us, and our kernels 39."""
    is_tiny = isinstance(logits, int) and logits <= _FEW_LOGITS
    if not (is_tiny and backend.name == "auto" and backend.is_for_gpu):
        return backend
    backend.note("linear_cross_entropy: XLA takes fewer launches for so few logits")
    return replace(backend, name="xla")


def _call(
    epilogue: Traced,
    bare: Product,
    backend: Backend,
    x: jax.Array,
    w: Any,
    labels: jax.Array,
    has_mean: bool,
) -> tuple[Head, list[jax.Array]] | None:
    """Returns the call that works in chunks, or None if the logits are to be computed at once."""
    if backend.name == "xla" or 0 in (*x.shape, *w.shape):
        return None
    product, *captured = epilogue.function.inputs
    if (parts := separated(epilogue.function, product)) is None:
        backend.advise(_NOT_POINTWISE)
        return None
    pointwise, before = parts
    given = dict(zip(captured, epilogue.captured, strict=True))
    leaves = before(*(given[value] for value in before.inputs))
    head = Head(bare.spec, bare.spec, pointwise, has_mean, backend)
    scaling: list[jax.Array] = []
    if isinstance(w, Quantized):
        w, *scaling = (lax.squeeze(y, range(y.ndim - 2)) for y in bare.factors[1:])
    return statistics.prepared(head, x, w, labels, leaves, scaling)


def _losses(
    rows: Statistics, labels: jax.Array, classes: Any, smoothing: Any, z_loss: Any
) -> jax.Array:
    """Returns each token's loss. It is 0 for a negative label, whatever that row holds."""
    peak, log_sum, chosen, mean = (jnp.where(labels < 0, 0, y) for y in rows)
    peak = finite_or_zero(peak)
    # The differences come first, so that a large common offset costs no accuracy.
    losses = peak - chosen
    if smoothing is not None:
        losses = (1 - smoothing) * losses - smoothing * mean
    losses = losses + log_sum + jnp.where(labels < classes, 0, jnp.nan)
    return losses if z_loss is None else losses + z_loss * jnp.square(peak + log_sum)


def _coefficients(weights: jax.Array, smoothing: Any, z_loss: Any) -> Coefficients:
    """Returns those of the sum of `weights * _losses(...)`."""
    return Coefficients(
        log_sum_exp=weights,
        squared_log_sum_exp=None if z_loss is None else weights * z_loss,
        chosen=-weights if smoothing is None else weights * (smoothing - 1),
        mean=None if smoothing is None else weights * -smoothing,
    )


def _all_at_once(
    epilogue: Traced, bare: Product, backend: Backend, labels: jax.Array, has_mean: bool
) -> Statistics:
    def reduced(accumulator: jax.Array) -> Statistics:
        (logits,) = epilogue(accumulator)
        rows = statistics_of(logits, labels)
        if not has_mean:
            return rows
        return rows._replace(mean=(below_peak(logits, rows.peak) / logits.shape[-1]).sum(-1))

    return layer.run(lambda: layer.layer(bare, backend, reduced, bare.spec.accumulate), backend)


def _product_type(x: jax.Array, w: jax.Array, bare: Product) -> Any:
    """Returns the abstract value of `x @ w`, unrounded."""
    left, right, axis = jax.typeof(x), jax.typeof(w), 0 if bare.spec.transpose_b else 1
    along = PartitionSpec(*entries(left)[:-1], entries(right)[axis])
    varying = left.manual_axis_type.varying | right.manual_axis_type.varying
    return left.update(
        shape=(*x.shape[:-1], w.shape[axis]),
        dtype=jnp.dtype(bare.spec.accumulate),
        weak_type=False,
        sharding=NamedSharding(mesh_of([left, right]), along),
        manual_axis_type=left.manual_axis_type.update(varying=varying),
    )


def _checked_matrices(x: Any, w: Any, dtype: Any) -> tuple[jax.Array, Any]:
    if isinstance(x, Quantized):
        raise TypeError("x is a Quantized, which only w may be; pass x.dequantize(), and a dtype.")
    matrices: list[Any] = []
    for name, value in (("x", x), ("w", w)):
        if isinstance(value, Quantized):
            matrices.append(value)
            continue
        matrices.append(value := arguments.array(value, name))
        if not is_float(value.dtype) or value.dtype.itemsize < 2:
            raise TypeError(
                f"{name} has dtype {value.dtype}; give a float type of 16 bits or more."
            )
    if dtype is not None and arguments.dtype(dtype, "dtype").itemsize < 2:
        raise TypeError(f"dtype is {jnp.dtype(dtype)}; give a float type of 16 bits or more.")
    if not matrices[0].ndim or matrices[1].ndim != 2:
        raise ValueError(
            f"x has shape {matrices[0].shape} and w {matrices[1].shape}; give (..., D) and (D, V), "
            "or (V, D) with transpose_w=True."
        )
    return matrices[0], matrices[1]


def _checked_labels(labels: Any, tokens: tuple[Any, ...]) -> jax.Array:
    """Returns them as int32, in which those beyond its range stay out of the vocabulary's."""
    limits = jnp.iinfo(jnp.int32)
    labels = arguments.array(labels, "labels")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels has dtype {labels.dtype}; give each token's class as an integer.")
    if labels.shape != tokens:
        raise ValueError(
            f"labels has shape {labels.shape}; it must have one label for each row of x, {tokens}."
        )
    own = jnp.iinfo(labels.dtype)
    if own.max > limits.max:
        labels = jnp.clip(labels, max(own.min, -1), limits.max)
    return labels.astype(jnp.int32)


def _checked_weights(weights: Any, labels: jax.Array, dtype: str) -> jax.Array:
    weights = arguments.array(1 if weights is None else weights, "weights").astype(dtype)
    trailing = zip(weights.shape[::-1], labels.shape[::-1], strict=False)
    if weights.ndim > labels.ndim or any(own not in (1, size) for own, size in trailing):
        raise ValueError(
            f"weights has shape {weights.shape}; it must broadcast to that of labels, "
            f"{labels.shape}. For a weight by class, pass class_weights[labels]."
        )
    return spread_like(weights, labels)


def _checked_scalar(value: Any, name: str, most: float) -> Any:
    """Returns None for a 0 that is known while tracing."""
    if isinstance(value, bool) or jnp.ndim(arguments.array(value, name)):
        raise TypeError(f"{name} is {value!r}; it must be one number.")
    if isinstance(value, jax.core.Tracer):
        return value.astype(jnp.promote_types(value.dtype, jnp.float32))
    if not (0 <= float(value) <= most and np.isfinite(float(value))):
        wanted = f"from 0 to {most}" if most < math.inf else "that is finite, and 0 or more"
        raise ValueError(f"{name} is {value}; give a number {wanted}.")
    return float(value) or None


def _checked_logits(logits: Any, tokens: tuple[Any, ...]) -> jax.Array:
    logits = arguments.array(logits, "The epilogue's result")
    if not is_float(logits.dtype) or logits.shape[:-1] != tokens or logits.ndim != len(tokens) + 1:
        raise ValueError(
            f"The epilogue returned {logits.dtype}{list(logits.shape)}; it must return the logits, "
            f"floats with a row for each of the {list(tokens)} tokens."
        )
    return logits
