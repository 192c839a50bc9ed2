"""Flax NNX layers that run as fused kernels.

Each but `MLP` extends Flax's class of its name and changes only the call, so constructors,
initial values and checkpoints are Flax's own.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck
from ck_jax._ops import arguments
from ck_jax.nn import _common
from ck_jax.nn._common import Function

with _common.importing("flax"):
    import flax.nnx as nnx

__all__ = ["MLP", "GroupNorm", "LayerNorm", "Linear", "RMSNorm"]

# Options that a kernel cannot honour: the one value allowed, and why.
_ACROSS_DEVICES = (None, "a kernel takes its statistics on one device")
_FIXED_OPTIONS: dict[str, tuple[Any, str]] = {
    "axis_name": _ACROSS_DEVICES,
    "axis_index_groups": _ACROSS_DEVICES,
    "promote_dtype": (nnx.nn.dtypes.promote_dtype, "the casts happen inside the kernel"),
    "dot_general": (jax.lax.dot_general, "the product is ck.gemm's"),
}


# Options that only say how a layer's parameters are made. The others must suit one `ck.mlp`.
_PARAMETER_OPTIONS = ("kernel_init", "kernel_metadata", "use_bias", "bias_init", "bias_metadata")


class _Fused(nnx.Module):
    """Refuses Flax's options that no kernel has, when a layer is made and when it is called."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._check_options()

    def _check_options(self) -> None:
        for name, (allowed, reason) in _FIXED_OPTIONS.items():
            if (value := getattr(self, name, allowed)) is not allowed:
                raise ValueError(
                    f"{type(self).__name__} got {name}={value!r}, but {reason}. Leave it at its "
                    "default, or use Flax's own layer here."
                )

    def _parameter(self, name: str) -> Any:
        held = getattr(self, name, None)
        value = held.get_value() if isinstance(held, nnx.Variable) else held
        return None if value is None else value[...]


class _Norm(_Fused):
    dtype: Any
    epsilon: float
    reduction_axes: Any

    def __call__(
        self,
        x: Any,
        mask: jax.Array | None = None,
        *,
        prologue: Function | None = None,
        out_dtype: Any = None,
        **options: Any,
    ) -> Any:
        """Normalizes `x`, an array or a tuple of them.

        The keywords are those of `ck.layer_norm`: `prologue`, `epilogue`, `out_dtype`,
        `return_input` and `return_stats`.
        """
        self._check_options()
        if mask is not None:
            raise ValueError(
                f"{type(self).__name__} got a mask, but a kernel takes its statistics over whole "
                "rows. Use Flax's own layer here."
            )
        inputs = arguments.arrays(x, "x")
        parameters = self._parameter("scale"), self._parameter("bias")
        dtype = _common.promoted(*inputs, *parameters) if self.dtype is None else self.dtype
        if jnp.dtype(dtype) == jnp.float64:  # the inputs decide the accumulate type
            inputs[0] = inputs[0].astype(dtype)
        return self._normalize(
            tuple(inputs),
            _common.normalized_shape(inputs, prologue),
            *parameters,
            eps=self.epsilon,
            prologue=prologue,
            out_dtype=dtype if out_dtype is None else out_dtype,
            **options,
        )

    def _normalize(self, x: Any, shape: Any, scale: Any, bias: Any, **options: Any) -> Any:
        raise NotImplementedError


class LayerNorm(_Norm, nnx.LayerNorm):
    """`flax.nnx.LayerNorm` on `ck.layer_norm`. The variance is always the stable one."""

    def _normalize(self, x: Any, shape: Any, scale: Any, bias: Any, **options: Any) -> Any:
        gamma, beta = (_along(self.feature_axes, shape, p) for p in (scale, bias))
        return ck.layer_norm(x, gamma, beta, axis=self.reduction_axes, **options)


class RMSNorm(_Norm, nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on `ck.rms_norm`."""

    def _normalize(self, x: Any, shape: Any, scale: Any, bias: Any, **options: Any) -> Any:
        gamma = _along(self.feature_axes, shape, scale)
        return ck.rms_norm(x, gamma, axis=self.reduction_axes, **options)


class GroupNorm(_Norm, nnx.GroupNorm):
    """`flax.nnx.GroupNorm` on `ck.group_norm`. Any `reduction_axes` must be the last axes."""

    def _normalize(self, x: Any, shape: Any, scale: Any, bias: Any, **options: Any) -> Any:
        channels = self.num_groups * self.group_size
        if shape[-1:] != (channels,):  # with no scale or bias, nothing else would notice
            raise ValueError(
                f"The layer has {channels} features, but its input has shape {shape}; they must be "
                "along its last axis."
            )
        batch_ndim = min(1, len(shape) - 1)
        if self.reduction_axes is not None:
            axes = arguments.axes(self.reduction_axes, len(shape), "reduction_axes")
            if axes != tuple(range(-len(axes), 0)):
                raise ValueError(
                    f"reduction_axes is {self.reduction_axes!r} for an input of shape {shape}; "
                    "they must be its last axes. Move the others first, or use Flax's own layer."
                )
            batch_ndim = len(shape) - len(axes)
        return ck.group_norm(x, self.num_groups, scale, bias, batch_ndim=batch_ndim, **options)


def _along(feature_axes: Any, shape: tuple[int, ...], parameter: Any) -> Any:
    """The flat `parameter`, laid along the feature axes of an input of `shape`."""
    if parameter is None:
        return None
    axes = arguments.axes(feature_axes, len(shape), "feature_axes")
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape, -len(shape))]
    if parameter.size != math.prod(sizes):
        raise ValueError(
            f"The layer has {parameter.size} features, but its input of shape {shape} has "
            f"{math.prod(sizes)} along feature_axes={feature_axes!r}."
        )
    return parameter.reshape(sizes)


class Linear(_Fused, nnx.Linear):
    """`flax.nnx.Linear` on `ck.gemm`, with the bias in the GEMM's epilogue.

    Its `kernel` may hold a `ck.Quantized`.
    """

    def __call__(
        self,
        inputs: Any,
        out_sharding: Any = None,
        *,
        epilogue: Function | None = None,
        out_dtype: Any = None,
        add_to: Any = None,
        sum_dtype: Any = None,
    ) -> Any:
        """`epilogue(inputs @ kernel + bias)`. The keywords are those of `ck.gemm`."""
        self._check_width(inputs)
        dtype = self._dtype_for(inputs)
        return ck.gemm(
            _common.as_factor(inputs, dtype),
            self._parameter("kernel"),
            out_sharding=out_sharding,
            sum_dtype=sum_dtype,
            **self._options(dtype, epilogue, out_dtype, add_to),
        )

    def _check_width(self, inputs: Any) -> None:
        if not isinstance(inputs, ck.Quantized):
            inputs = arguments.array(inputs, "The layer's input")
        width, shape = self._parameter("kernel").shape[-2], inputs.shape
        if shape and shape[-1] != width:
            raise ValueError(
                f"The layer takes {width} features, but its input has shape {shape}; they must be "
                "along its last axis."
            )

    def _dtype_for(self, inputs: Any) -> Any:
        self._check_options()
        if self.dtype is not None:
            return self.dtype
        return _common.product_dtype(inputs, self._parameter("kernel"), self._parameter("bias"))

    def _options(
        self, dtype: Any, epilogue: Function | None, out_dtype: Any, add_to: Any
    ) -> dict[str, Any]:
        """The keywords of `ck.gemm` or `ck.mlp`, when this layer is the last product."""
        bias, preferred = self._parameter("bias"), self.preferred_element_type
        if out_dtype is None and add_to is None and preferred is not None:
            out_dtype = preferred if bias is None else jnp.promote_types(preferred, dtype)
        return {
            "epilogue": _common.after_bias(bias, epilogue),
            "dtype": dtype,
            "out_dtype": out_dtype,
            "add_to": add_to,
            "precision": self.precision,
        }


class MLP(nnx.Module):
    """`down(activation(up(x)))`, or `down(activation(gate(x)) * up(x))`, on `ck.mlp`.

    Args:
        in_features: the width of the input.
        hidden_features: the width of the hidden layer.
        out_features: the width of the result; by default, the input's.
        activation: an elementwise function.
        gated: whether there is a `gate`.
        up_options: arguments of `gate` and `up` alone, which override `linear_options`. They may
            be the initializers, the metadata and `use_bias`, and so can shard the weights.
        down_options: likewise, for `down`.
        rngs: as for `Linear`.
        linear_options: further arguments of the `Linear` layers `gate`, `up` and `down`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Function = jax.nn.gelu,
        gated: bool = False,
        up_options: Mapping[str, Any] | None = None,
        down_options: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
        **linear_options: Any,
    ) -> None:
        if not callable(activation):
            raise TypeError(f"activation must be a function, but is a {type(activation).__name__}.")
        up = {"rngs": rngs, **linear_options, **_own_options(up_options, "up_options")}
        down = {"rngs": rngs, **linear_options, **_own_options(down_options, "down_options")}
        out_features = in_features if out_features is None else out_features
        self.activation = activation
        self.gate = Linear(in_features, hidden_features, **up) if gated else nnx.data(None)
        self.up = Linear(in_features, hidden_features, **up)
        self.down = Linear(hidden_features, out_features, **down)

    def __call__(
        self,
        inputs: Any,
        out_sharding: Any = None,
        *,
        epilogue: Function | None = None,
        out_dtype: Any = None,
        add_to: Any = None,
        sum_dtype: Any = None,
    ) -> Any:
        """The keywords are those of `Linear`, and all but `sum_dtype` apply only to `down`."""
        first = [self.up] if self.gate is None else [self.gate, self.up]
        kernels = tuple(layer._parameter("kernel") for layer in first)
        biases = [layer._parameter("bias") for layer in first]

        def hidden(*accumulators: jax.Array) -> jax.Array:
            gate, *linear = map(_common.plus, accumulators, biases)
            if not linear:
                return self.activation(gate)
            return arguments.array(self.activation(gate), "The activation's result") * linear[0]

        self.up._check_width(inputs)
        dtype = self.up._dtype_for(inputs)
        return ck.mlp(
            _common.as_factor(inputs, dtype),
            kernels[0] if self.gate is None else kernels,
            self.down._parameter("kernel"),
            activation=hidden,
            out_sharding=out_sharding,
            sum_dtype=sum_dtype,
            **self.down._options(dtype, epilogue, out_dtype, add_to),
        )


def _own_options(options: Mapping[str, Any] | None, name: str) -> Mapping[str, Any]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"{name} is a {type(options).__name__}; give a dict of Linear's arguments.")
    if others := [key for key in options or () if key not in _PARAMETER_OPTIONS]:
        raise ValueError(
            f"{name} has {others[0]!r}, but may only have {', '.join(_PARAMETER_OPTIONS)}. Give "
            "any other option to MLP itself, for all its layers."
        )
    return options or {}
