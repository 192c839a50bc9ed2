"""The table of scalar ops: for each, the jaxpr equations it covers, its C++ and its plain JAX.

To teach kernels a primitive, add a row here and, if C++ has no operator for it, a function to
ffi/arch/math.h.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ck_jax._programs import casts, markers
from ck_jax._programs.dtypes import CPP_TYPES, accumulate_type, bits, is_float, name_of
from ck_jax._programs.program import Node

Param: TypeAlias = int | tuple[int, ...] | None


@dataclass(frozen=True)
class Op:
    """A row of the table.

    `cpp` takes the node and its arguments' names, and `jax` the node and its arguments. Unless the
    op is `raw`, `cpp` gets narrow floats as f32, and the emitter rounds to the node's type.
    """

    cpp: Callable[..., str]
    jax: Callable[..., jax.Array]
    raw: bool = False
    param: Callable[[Mapping[str, Any]], Param] = lambda _: None
    reads: tuple[str, ...] = ()  # the equation's parameters that the row accounts for
    accepts: Callable[[Sequence[str], str], bool] = lambda _arguments, _result: True


def _formula(template: str, function: Callable[..., jax.Array], **fields: Any) -> Op:
    return Op(lambda _, *args: template.format(*args), lambda _, *args: function(*args), **fields)


def _call(name: str, function: Callable[..., jax.Array], **fields: Any) -> Op:
    def cpp(_: Node, *args: str) -> str:
        return f"math::{name}({', '.join(args)})"

    return Op(cpp, lambda _, *args: function(*args), **fields)


def _cast(name: str, function: Callable[..., jax.Array], **fields: Any) -> Op:
    return Op(
        lambda node, x: f"{name}<{CPP_TYPES[node.dtype]}>({x})",
        lambda node, x: function(x, jnp.dtype(node.dtype)),
        raw=True,
        **fields,
    )


def _rounded_once(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`function` of several steps as one op, which does not round between them."""

    def wrapped(*args: jax.Array) -> jax.Array:
        dtype = args[0].dtype
        return function(*(a.astype(accumulate_type(dtype.name)) for a in args)).astype(dtype)

    return wrapped


def _horner(step: Callable[..., Any], x: Any, *coefficients: Any) -> Any:
    *lower, total = coefficients
    for coefficient in reversed(lower):
        total = step(total, x, coefficient)
    return total


def _select(choose: Callable[..., Any], selector: Any, *cases: Any) -> Any:
    """An index out of range takes the nearest case. A bool counts as 0 or 1."""
    *earlier, chosen = cases
    for index in reversed(range(len(earlier))):
        chosen = choose(selector, index, earlier[index], chosen)
    return chosen


def _choose(selector: jax.Array, index: int, case: jax.Array, later: jax.Array) -> jax.Array:
    return jnp.where(~selector if selector.dtype == jnp.bool_ else selector <= index, case, later)


def _one_type(arguments: Sequence[str], result: str) -> bool:
    return set(arguments) == {result}


_SAME_NAME = """
    abs acos acosh add asin asinh atan atan2 atanh cbrt ceil cos cosh div erf erfc exp exp2 expm1
    floor is_finite log log1p logistic neg rem rsqrt sign sin sinh sqrt sub tan tanh
"""
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BITWISE = ("and", "or", "xor", "not")
_SHIFTS = ("shift_left", "shift_right_arithmetic", "shift_right_logical")

OPS: dict[str, Op] = {
    **{name: _call(name, getattr(lax, name)) for name in _SAME_NAME.split()},
    **{name: _formula(f"{{}} {c} {{}}", getattr(lax, name)) for name, c in _COMPARISONS.items()},
    # An int4 is held in 8 bits, so its shifts would be wrong.
    **{name: _call(name, getattr(lax, name), accepts=lambda _, t: t != "int4") for name in _SHIFTS},
    **{name: _call(f"bitwise_{name}", getattr(lax, f"bitwise_{name}")) for name in _BITWISE},
    "mul": _call("mul", lax.mul, reads=("out_dtype",), accepts=_one_type),
    "maximum": _call("maximum", lax.max),
    "minimum": _call("minimum", lax.min),
    "clamp": _formula(
        "math::minimum(math::maximum({1}, {0}), {2})",
        lambda low, x, high: lax.min(lax.max(x, low), high),
    ),
    "log2": _call("log2", _rounded_once(jnp.log2)),
    "square": _formula("math::integer_pow<2>({})", lax.square),
    "one_minus_square": _call("one_minus_square", _rounded_once(lambda x: (1 + x) * (1 - x))),
    "pow": _call("pow", lax.pow, accepts=lambda _, result: is_float(result)),
    "true_divide": _formula("{} / {}", markers.true_divide, accepts=lambda _, t: is_float(t)),
    "integer_pow": Op(
        lambda node, x: f"math::integer_pow<{node.param}>({x})",
        lambda node, x: lax.integer_pow(x, node.param),
        param=lambda params: int(params["y"]),
        reads=("y",),
    ),
    "round": Op(
        lambda node, x: f"math::round_{'even' if node.param else 'away'}({x})",
        lambda node, x: lax.round(x, lax.RoundingMethod(node.param)),
        param=lambda params: int(params["rounding_method"]),
        reads=("rounding_method",),
    ),
    "reduce_precision": Op(
        lambda node, x: "math::reduce_precision<{}, {}>({})".format(*node.param, x),
        lambda node, x: lax.reduce_precision(x, *node.param),
        param=lambda params: (int(params["exponent_bits"]), int(params["mantissa_bits"])),
        reads=("exponent_bits", "mantissa_bits"),
        accepts=lambda _, result: result in ("bfloat16", "float32", "float64"),
    ),
    "polynomial": Op(
        lambda _, *args: _horner("math::fma({}, {}, {})".format, *args),
        lambda _, *args: _rounded_once(lambda *a: _horner(lambda t, x, c: t * x + c, *a))(*args),
        reads=("unroll",),
        accepts=lambda arguments, result: len(arguments) > 2 and is_float(result),
    ),
    "select_n": Op(
        lambda _, *args: _select("(+{} <= {} ? {} : {})".format, *args),
        lambda _, *args: _select(_choose, *args),
        raw=True,
        accepts=lambda arguments, _: len(arguments) > 2,
    ),
    "convert": _cast(
        "convert", casts.convert, reads=("new_dtype", "weak_type", "sharding", "dtype")
    ),
    "round_for_good": _cast("convert", casts.round_for_good, reads=("dtype",)),
    "saturate": _cast("saturate", casts.saturate, reads=("dtype",)),
    "bitcast_convert_type": _cast(
        "bit_cast",
        lax.bitcast_convert_type,
        reads=("new_dtype",),
        accepts=lambda arguments, result: bits(arguments[0]) == bits(result) >= 8,
    ),
}

_RENAMED = {
    "add_any": "add",
    "ck_convert": "convert",
    "ck_round_for_good": "round_for_good",
    "ck_saturate": "saturate",
    "ck_true_divide": "true_divide",
    "convert_element_type": "convert",
    "max": "maximum",
    "min": "minimum",
}


def translate(eqn: JaxprEqn) -> tuple[str, Param] | None:
    """The `op` and `param` of the node for `eqn`, or None if kernels cannot compute it."""
    name = _RENAMED.get(eqn.primitive.name, eqn.primitive.name)
    if name not in OPS:
        return None
    op = OPS[name]
    types = [name_of(getattr(v.aval, "dtype", None)) for v in (*eqn.invars, *eqn.outvars)]
    # A parameter that is new to us, or an `accuracy`, may change the meaning unless it is unset.
    unknown = [key for key, value in eqn.params.items() if not (value is None or key in op.reads)]
    if unknown or not (CPP_TYPES.keys() >= {*types} and op.accepts(types[:-1], types[-1])):
        return None
    return name, op.param(eqn.params)


def evaluate(node: Node, *arrays: jax.Array) -> jax.Array:
    """`node` in plain JAX. Its arguments are scalars or of one rank, and broadcast together."""
    return OPS[node.op].jax(node, *arrays)
