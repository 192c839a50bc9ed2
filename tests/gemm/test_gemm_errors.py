"""Wrong arguments to `ck.gemm` and `ck.mlp` fail while tracing, and name their cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ck_jax as ck

A, B = np.ones((4, 8), np.float32), np.ones((8, 6), np.float32)
C = A @ B


@pytest.fixture(autouse=True, params=["kernel", "xla"])
def backend(request):
    with ck.backend(request.param):
        yield


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (A, A, {}, ValueError, r"\(4, 8\).*8 and 4 values"),
        (A, B, {"transpose_b": True}, ValueError, "to be transposed.*transpose_b=False"),
        (A, B.T, {}, ValueError, r"stored as \(N, K\), pass transpose_b=True"),
        (np.ones((2, 4, 8)), np.ones((3, 8, 6)), {}, ValueError, "batch axes"),
        (1.0, B, {}, ValueError, "a is a scalar"),
        (A, [B, B], {}, TypeError, "b must be an array, but is a list"),
        (A, (B, B), {"epilogue": lambda acc: acc}, TypeError, "is given two products"),
        (A, (B, B, B), {}, ValueError, "tuple of 3"),
        (A, (B, B[:, :3]), {}, ValueError, "must be alike"),
        (A, (B, B.astype(np.float16)), {}, TypeError, "must be alike"),
        (A.astype(np.int32), B.astype(np.int32), {}, TypeError, "a of int32 by b of int32"),
        (A.astype(np.int8), B.astype(jnp.float8_e5m2), {}, TypeError, "Cannot multiply"),
        (A.astype(np.complex64), B, {}, TypeError, "complex64"),
        (A, B, {"epilogue": "gelu"}, TypeError, "epilogue must be a function"),
        (A, B, {"epilogue": lambda acc: "gelu"}, TypeError, "must return arrays"),
        (A, B, {"dtype": np.int8}, TypeError, "float type"),
        (A, B, {"out_dtype": (np.float16, np.float16)}, ValueError, "structure"),
        (A, B, {"add_to": C[0]}, ValueError, r"add_to has shape \(6,\)"),
        (A, B, {"add_to": C, "out_dtype": np.float16}, ValueError, "Leave out_dtype out"),
        (A, (B, B), {"add_to": C}, TypeError, "With add_to, the result must be an array"),
        (A, B, {"split_k": 0}, ValueError, "split_k is 0"),
        (A, B, {"split_k": 2.0}, TypeError, "split_k must be a Python int"),
        (A, B, {"precision": "best"}, ValueError, "precision is 'best'"),
        (A, B, {"out_sharding": "x"}, TypeError, "out_sharding is a str"),
    ],
)
def test_gemm(a, b, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: ck.gemm(a, b, **options))


@pytest.mark.parametrize(
    ("w_out", "activation", "error", "message"),
    [
        (B.T, None, TypeError, "activation must be a function"),
        (B.T, lambda acc: (acc, acc), TypeError, "activation's result must be an array"),
        (B, jax.nn.relu, ValueError, r"hidden layer has shape \(4, 6\) and w_out.*transpose_w"),
    ],
)
def test_mlp(w_out, activation, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: ck.mlp(A, B, w_out, activation=activation))


@pytest.mark.parametrize(
    ("operand", "point"),
    [
        (lambda b: b, B.astype(jnp.float8_e4m3fn)),
        (lambda b: b.astype(jnp.float8_e4m3fn), B),
        (lambda scale: ck.Quantized(B.astype(np.int8), scale), B[:1]),
        (lambda scale: ck.Quantized(B.astype(np.int8), scale), B),
    ],
)
def test_there_is_no_derivative_by_a_narrow_operand(operand, point):
    with pytest.raises(TypeError, match="b is quantized or has 8 bits"):
        jax.eval_shape(jax.grad(lambda x: ck.gemm(A, operand(x)).sum()), point)
