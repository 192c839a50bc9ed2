"""Equinox layers that run as fused kernels.

Each extends Equinox's class of its name and changes only the call, so constructors, initial values
and checkpoints are Equinox's own. As there, a layer takes one example. Under `jax.vmap` the batch
is still one kernel.
"""

from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck
from ck_jax._ops import arguments
from ck_jax.nn import _common
from ck_jax.nn._common import Function

with _common.importing("equinox"):
    import equinox as eqx

__all__ = ["GroupNorm", "LayerNorm", "Linear", "RMSNorm"]

_NO_STATE: Any = object()


def _with_state(result: Any, state: Any) -> Any:
    return result if state is _NO_STATE else (result, state)


def _check_example(layer: eqx.Module, given: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if given != wanted:
        raise ValueError(
            f"{type(layer).__name__} takes one example of shape {wanted}, but got {given}. For a "
            "batch, call jax.vmap(layer)."
        )


def _all_axes(layer: Any, x: Any, options: dict[str, Any]) -> tuple[int, ...]:
    shape = _common.normalized_shape(arguments.arrays(x, "x"), options.get("prologue"))
    _check_example(layer, shape, layer.shape)
    return tuple(range(len(shape)))


class LayerNorm(eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm` on `ck.layer_norm`."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None, **options: Any) -> Any:
        """Normalizes `x`, an array or a tuple of them. Any `state` is returned as it came.

        The further keywords are those of `ck.layer_norm`: `prologue`, `epilogue`, `out_dtype`,
        `return_input` and `return_stats`.
        """
        axes = _all_axes(self, x, options)
        y = ck.layer_norm(x, self.weight, self.bias, axis=axes, eps=self.eps, **options)
        return _with_state(y, state)


class RMSNorm(eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm` on `ck.rms_norm`. It is called as `LayerNorm` is."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None, **options: Any) -> Any:
        axes = _all_axes(self, x, options)
        options["epilogue"] = _common.after_bias(self.bias, options.get("epilogue"))
        return _with_state(ck.rms_norm(x, self.weight, axis=axes, eps=self.eps, **options), state)


class GroupNorm(eqx.nn.GroupNorm):
    """`equinox.nn.GroupNorm` on `ck.group_norm`. It is called as `LayerNorm` is, channels first."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None, **options: Any) -> Any:
        layout: dict[str, Any] = {"channels_first": True, "batch_ndim": 0}
        y = ck.group_norm(x, self.groups, self.weight, self.bias, eps=self.eps, **layout, **options)
        return _with_state(y, state)


class Linear(eqx.nn.Linear):
    """`equinox.nn.Linear` on `ck.gemm`, with the bias in the GEMM's epilogue.

    Its `weight` may be a `ck.Quantized`.
    """

    def __call__(
        self,
        x: Any,
        *,
        key: Any = None,
        epilogue: Function | None = None,
        out_dtype: Any = None,
        add_to: Any = None,
        sum_dtype: Any = None,
    ) -> Any:
        """`epilogue(weight @ x + bias)`. The keywords after `key` are those of `ck.gemm`."""
        x = x if isinstance(x, ck.Quantized) else jnp.asarray(x)
        _check_example(self, x.shape, () if self.in_features == "scalar" else (self.in_features,))
        x = jnp.reshape(x, 1) if self.in_features == "scalar" else x
        weight, bias = self.weight, self.bias
        if isinstance(weight, ck.Quantized) and weight.shape[-1:] != x.shape:
            raise ValueError(
                f"The layer takes {x.shape[0]} features, but its weight has shape {weight.shape}. "
                "Equinox stores it as (outputs, inputs), so give it q.T of a (K, N) weight."
            )
        if self.out_features == "scalar":
            weight, bias = jax.tree.map(lambda p: p[0], (weight, bias))
        dtype = _common.product_dtype(x, weight, bias)
        return ck.gemm(
            _common.as_factor(x, dtype),
            weight,
            transpose_b=weight.ndim == 2,
            epilogue=_common.after_bias(bias, epilogue),
            dtype=dtype,
            out_dtype=out_dtype,
            add_to=add_to,
            sum_dtype=sum_dtype,
        )
