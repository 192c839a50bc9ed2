"""`gemm`, `mlp` and `gemms_saveable`."""

from collections.abc import Callable
from typing import Any

import jax

from ck_jax import _backend
from ck_jax._ops import arguments
from ck_jax._ops.gemm.layer import after_activation, check_activation, checked_function, layer, run
from ck_jax._ops.gemm.operands import Product, product, summed_in
from ck_jax._ops.staging import staged


@staged("a", "b", "add_to")
def gemm(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    epilogue: Callable[..., Any] | None = None,
    dtype: Any = None,
    out_dtype: Any = None,
    add_to: Any = None,
    split_k: int | None = None,
    deterministic: bool = True,
    precision: Any = None,
    out_sharding: Any = None,
    sum_dtype: Any = None,
) -> Any:
    """`round(epilogue(a @ b))` as one kernel. Shapes and broadcasting are `jnp.matmul`'s.

    Floats are multiplied in their promoted type, and a float of 16 bits or more with fp8, int8 or
    int4 in that float. They accumulate in float32 (float64 in itself), and two int8 in int32.

    Args:
        a: an array or a `Quantized`.
        b: likewise, or a pair of them: the epilogue then gets two accumulators.
        transpose_a: whether `a` is stored as (..., K, M).
        transpose_b: whether `b` is stored as (..., N, K).
        epilogue: a function of the unrounded product, with any scales applied. It may close over
            arrays, split the last axis in halves, and return a pytree.
        dtype: the float type that float operands are cast to first, and the default `out_dtype`.
            Their gradients keep their own types, and come straight from the accumulator.
        out_dtype: what float32 and float64 results are rounded to: a dtype, or a pytree of them.
            By default that of `a`, if it is a float of 16 bits or more, else float32. The product
            of two int8 arrays stays int32 unless this is given.
        add_to: an array of the result's shape. The result is added to it and rounded once to its
            dtype, in place if it is donated.
        split_k: forces K to be split in this many parts. The epilogue runs once, after their sum.
        deterministic: if False, those parts may be added atomically, in any order.
        precision: how float32 is multiplied, as in `jnp.matmul`. Unless this or
            `jax.default_matmul_precision` is "highest", it may be rounded to TensorFloat-32.
        out_sharding: the product's sharding over Explicit axes, as in `jnp.matmul`.
        sum_dtype: a float type to which partial products, and those of the operands' gradients,
            may be rounded before devices add them. By default they stay in the accumulate type.
    """
    backend = _backend.current()

    def layers() -> Any:
        bare = product(
            a,
            b,
            backend,
            transpose_a=arguments.flag(transpose_a, "transpose_a"),
            transpose_b=arguments.flag(transpose_b, "transpose_b"),
            dtype=dtype,
            precision=precision,
            split_k=split_k,
            deterministic=arguments.flag(deterministic, "deterministic"),
        )
        fn = checked_function(epilogue, "epilogue", b)
        return layer(summed_in(sum_dtype, bare), backend, fn, out_dtype, add_to, out_sharding)

    return run(layers, backend)


def mlp(
    x: Any,
    w_in: Any,
    w_out: Any,
    *,
    activation: Callable[..., Any],
    epilogue: Callable[..., Any] | None = None,
    transpose_w: bool = False,
    dtype: Any = None,
    out_dtype: Any = None,
    add_to: Any = None,
    precision: Any = None,
    out_sharding: Any = None,
    sum_dtype: Any = None,
) -> Any:
    """`gemm(gemm(x, w_in, epilogue=activation), w_out, epilogue=epilogue)`, with a faster backward.

    That runs the activation's derivative, and the gradients of the arrays it closes over, in the
    epilogue of the GEMM that makes the hidden layer's gradient.

    Args:
        x: the input. The hidden layer has its type, or `dtype`.
        w_in: whatever `b` of `gemm` may be. A pair, or packed halves, make a gated MLP.
        w_out: likewise.
        activation: the first GEMM's epilogue. It must return one array.
        transpose_w: whether both weights are stored as (outputs, inputs).

    The other arguments are those of `gemm`, for the second product; `dtype`, `precision` and
    `sum_dtype` hold for both.
    """
    check_activation(activation, w_in)
    transpose_w = arguments.flag(transpose_w, "transpose_w")
    backend = _backend.current()

    def times(a: Any, b: Any, names: tuple[str, str]) -> Product:
        options = {"transpose_b": transpose_w, "dtype": dtype, "precision": precision}
        return summed_in(sum_dtype, product(a, b, backend, names=names, **options))

    def layers() -> Any:
        first = times(x, w_in, ("x", "w_in"))
        second = after_activation(
            first, activation, backend, lambda h: times(h, w_out, ("the hidden layer", "w_out"))
        )
        fn = checked_function(epilogue, "epilogue", w_out)
        return layer(second, backend, fn, out_dtype, add_to, out_sharding)

    return run(layers, backend)


gemms_saveable = jax.checkpoint_policies.dots_saveable
