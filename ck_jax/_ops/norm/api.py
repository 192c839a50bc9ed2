"""`layer_norm`, `rms_norm` and `group_norm`: the public functions."""

from functools import partial
from typing import Any

from ck_jax import _backend
from ck_jax._ops.norm.layout import over_axes, over_groups
from ck_jax._ops.norm.normalize import Epilogue, Options, Prologue, normalize
from ck_jax._ops.staging import staged


@staged("x", "gamma", "beta")
def layer_norm(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    *,
    axis: int | tuple[int, ...] = -1,
    eps: float = 1e-5,
    prologue: Prologue = None,
    epilogue: Epilogue = None,
    out_dtype: Any = None,
    return_input: bool = False,
    return_stats: bool = False,
) -> Any:
    """`epilogue((h - mean) / sqrt(var + eps) * gamma + beta)` for `h = prologue(*x)`, fused.

    Args:
        x: an array, or a tuple of arrays. Floats are widened to float32 (float64 if any is that).
        gamma: a scale that broadcasts to the input. Unless the normalized axes are the last ones,
            it must have the input's rank.
        beta: a shift, likewise.
        axis: the axis or axes to normalize over, adjacent or not.
        eps: added to the variance.
        prologue: combines the inputs; by default, their sum. Its result is rounded only for
            `return_input`.
        epilogue: a function of the normalized value. It may return a pytree.
        out_dtype: what float32 and float64 results are rounded to: a dtype, or a pytree of them.
            By default the first input's, if that is a float of 16 bits or more, else float32.
        return_input: also return the prologue's result, in the inputs' promoted float dtype.
            If that has 16 bits, the norm is that of the rounded result.
        return_stats: also return a `NormStats`.

    Returns:
        The result; or a tuple of it, then the input if asked for, then the statistics.
    """
    lay_out = partial(over_axes, axis, gamma, beta)
    options = Options(True, eps, prologue, epilogue, out_dtype, return_input, return_stats)
    return normalize(x, lay_out, options, _backend.current())


@staged("x", "gamma")
def rms_norm(
    x: Any,
    gamma: Any = None,
    *,
    axis: int | tuple[int, ...] = -1,
    eps: float = 1e-6,
    prologue: Prologue = None,
    epilogue: Epilogue = None,
    out_dtype: Any = None,
    return_input: bool = False,
    return_stats: bool = False,
) -> Any:
    """`epilogue(h / sqrt(mean(h**2) + eps) * gamma)` for `h = prologue(*x)`, as one kernel.

    The arguments and results are those of `layer_norm`.
    """
    lay_out = partial(over_axes, axis, gamma, None)
    options = Options(False, eps, prologue, epilogue, out_dtype, return_input, return_stats)
    return normalize(x, lay_out, options, _backend.current())


@staged("x", "gamma", "beta")
def group_norm(
    x: Any,
    num_groups: int,
    gamma: Any = None,
    beta: Any = None,
    *,
    channels_first: bool = False,
    batch_ndim: int = 1,
    eps: float = 1e-5,
    prologue: Prologue = None,
    epilogue: Epilogue = None,
    out_dtype: Any = None,
    return_input: bool = False,
    return_stats: bool = False,
) -> Any:
    """Normalizes each example over its spatial axes and each group of channels.

    Args:
        x: `(*batch, *spatial, C)`, or `(*batch, C, *spatial)` with `channels_first`; or a tuple
            that `prologue` combines into that.
        num_groups: how many groups of neighbouring channels there are. It must divide C.
        gamma: a scale of shape `(C,)`.
        beta: a shift of shape `(C,)`.
        channels_first: whether the channels come before the spatial axes.
        batch_ndim: the number of batch axes; 0 for one example.

    The other arguments and the results are those of `layer_norm`. The statistics have the shape
    `(*batch, num_groups)`.
    """
    lay_out = partial(over_groups, num_groups, channels_first, batch_ndim, gamma, beta)
    options = Options(True, eps, prologue, epilogue, out_dtype, return_input, return_stats)
    return normalize(x, lay_out, options, _backend.current())
