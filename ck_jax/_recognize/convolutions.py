"""Computes a `conv_general_dilated` by the anchor for products, with windows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.export import is_symbolic_dim

from ck_jax._backend import Backend
from ck_jax._ops.conv import geometry
from ck_jax._ops.conv.convolve import convolve
from ck_jax._programs import shards
from ck_jax._programs.function import Step, Value

NAME = "conv_general_dilated"


def why_no_windows(step: Step) -> str | None:
    """Returns why none of a convolution's three passes is this step."""
    params = step.eqn.params
    if not 1 <= len(params["window_strides"]) <= 3:
        return f"{NAME}: no kernel computes it in {len(params['window_strides'])} dimensions"
    if params["batch_group_count"] > 1:
        return f"{NAME}: no kernel computes it with batch groups"
    if max(params["lhs_dilation"]) > 1 and max(params["window_strides"]) > 1:
        return f"{NAME}: no kernel computes it with both strides and a dilated image"
    image, kernel = step.inputs
    fixed = (
        *(image.shape[axis] for axis in params["dimension_numbers"].lhs_spec[1:]),
        *kernel.shape,
    )
    if not all(isinstance(size, int) for size in fixed):
        return f"{NAME}: no kernel computes it with a symbolic size other than the batch's"
    if any(shards.entries(image.aval)[axis] for axis in params["dimension_numbers"].lhs_spec[2:]):
        return f"{NAME}: XLA divides an image among devices better, by exchanging only its edges"
    if shards.has_auto_axes([image.aval, kernel.aval]):
        return (
            f"{NAME}: on Auto mesh axes the pixels may be sharded, and a kernel would gather them. "
            "Make the axes Explicit, or use jax.shard_map"
        )
    if step.outputs[0].dtype != image.dtype:  # JAX has no gradient for that
        return f"{NAME}: no kernel computes {step.outputs[0].dtype} from {image.dtype} under fuse"
    return None


def on_stored_image(step: Step, makers: dict[Value, Step]) -> Step:
    """Returns the same convolution of the image before any transposes and zero padding."""
    params, (image, kernel) = dict(step.eqn.params), step.inputs
    while maker := makers.get(image):
        numbers = params["dimension_numbers"]
        if maker.name == "transpose":
            order = maker.eqn.params["permutation"]
            axes = tuple(order[axis] for axis in numbers.lhs_spec)
            params["dimension_numbers"] = numbers._replace(lhs_spec=axes)
        elif set(params["lhs_dilation"]) == {1} and (
            edges := _zeros(maker, numbers.lhs_spec, makers)
        ):
            pairs = zip(params["padding"], edges, strict=True)
            params["padding"] = tuple((own[0] + more[0], own[1] + more[1]) for own, more in pairs)
        else:
            break
        image = maker.inputs[0]
    return replace(step, eqn=step.eqn.replace(params=params), inputs=[image, kernel])


def _zeros(
    step: Step, axes: Sequence[int], makers: dict[Value, Step]
) -> list[tuple[int, int]] | None:
    """Returns how many zeros `step` puts around each spatial axis, if that is all that it does."""
    if step.name != "pad":
        return None
    filling, edges = step.inputs[1], [step.eqn.params["padding_config"][axis] for axis in axes]
    while (cast := makers.get(filling)) and cast.name in ("convert_element_type", "pvary"):
        filling = cast.inputs[0]
    is_zero = not isinstance(filling.constant, jax.Array | None) and filling.constant == 0
    is_static = not any(is_symbolic_dim(n) for edge in edges for n in edge)
    if not (is_zero and is_static) or any(map(any, edges[:2])):
        return None
    only_adds = all(low >= 0 and high >= 0 and not inner for low, high, inner in edges)
    return [(int(low), int(high)) for low, high, _ in edges[2:]] if only_adds else None


def multiply(step: Step, backend: Backend, image: jax.Array, kernel: jax.Array) -> list[Any]:
    """Returns the results of `step`, which `why_no_windows` accepts."""
    params, result = step.eqn.params, step.outputs[0].aval
    lhs, rhs, out = params["dimension_numbers"]
    image_order, result_order = ((batch, *spatial, own) for batch, own, *spatial in (lhs, out))
    if image_order != tuple(range(image.ndim)):
        backend.note(
            f"{NAME}: the image is transposed before the kernel, to have its channels last"
        )
    with step.source():
        image, kernel = image.transpose(image_order), kernel.transpose(*rhs[2:], rhs[1], rhs[0])
        is_spread = max(params["lhs_dilation"]) > 1
        windows = (geometry.transposed if is_spread else geometry.forward)(
            geometry.Shapes(
                image.shape[1:-1], kernel.shape[:-2], image.shape[-1], kernel.shape[-1]
            ),
            params["lhs_dilation" if is_spread else "window_strides"],
            params["rhs_dilation"],
            params["padding"],
            params["feature_group_count"],
        )
        is_sharded = bool(result.sharding.mesh.explicit_axes)
        y = convolve(
            image,
            kernel,
            windows,
            backend,
            epilogue=lambda y: y,
            dtype=step.inputs[0].aval.dtype,
            out_dtype=result.dtype,
            precision=params["precision"] or lax.Precision.DEFAULT,
            out_sharding=shards.permuted(result, result_order).sharding if is_sharded else None,
            sum_dtype=result.dtype if result.dtype.itemsize == 2 else None,
        )
        return [y.transpose([result_order.index(axis) for axis in range(y.ndim)])]
