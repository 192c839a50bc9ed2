"""`moe`: two grouped GEMMs. The first gathers the tokens, and the second adds up their rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from ck_jax import _backend
from ck_jax._backend import Backend
from ck_jax._engine.placement import explicit_sharding
from ck_jax._engine.ragged import scattered
from ck_jax._ops import arguments, rounding
from ck_jax._ops.experts.activation import activated
from ck_jax._ops.experts.bias import with_bias
from ck_jax._ops.experts.grouped import group_count, in_groups, integers, shape_of
from ck_jax._ops.experts.routing import Routes, route
from ck_jax._ops.experts.shards import by_shards
from ck_jax._ops.gemm.layer import added, after_activation, check_activation, layer, run
from ck_jax._ops.gemm.operands import Product, default_dtype, product
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._programs.dtypes import is_float


def moe(
    x: Any,
    w_in: Any,
    w_out: Any,
    experts: Any,
    gates: Any,
    *,
    activation: Callable[..., Any],
    b_in: Any = None,
    b_out: Any = None,
    transpose_w: bool = False,
    add_to: Any = None,
    dtype: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    out_sharding: Any = None,
) -> jax.Array:
    """The sum over j of `gates[..., j] * mlp(x, w_in[experts[..., j]], w_out[experts[..., j]])`.

    No token is dropped, and an expert has no capacity.

    Args:
        x: the tokens, (..., D).
        w_in: (E, D, hidden): an array, a `Quantized`, or a pair of either.
        w_out: (E, hidden, D): an array or a `Quantized`.
        experts: (..., k) integers. A number outside [0, E) adds nothing.
        gates: (..., k) floats.
        activation: as in `mlp`. It sees (rows, hidden) with the rows in no stated order, so what it
            closes over must broadcast over rows.
        b_in: the experts' first biases, (E, hidden), or a pair of them if `w_in` is a pair.
        b_out: their second biases, (E, D).
        transpose_w: whether both weights are stored as (E, outputs, inputs).

    The other arguments are those of `mlp`.
    """
    check_activation(activation, w_in)
    transposed = arguments.flag(transpose_w, "transpose_w")
    tokens = _checked_tokens(x, experts, gates)
    count, n_axis = _expert_count(w_in, w_out, transposed), -2 if transposed else -1
    matrices = w_in if isinstance(w_in, tuple) else (w_in,)
    shape = (*tokens[0].shape[:-1], shape_of(w_out, "w_out")[n_axis])
    sharding = arguments.sharding(out_sharding, len(shape))
    if add_to is not None:
        tokens.append(addend := arguments.array(add_to, "add_to"))
        if addend.shape != shape:
            raise ValueError(
                f"add_to has shape {addend.shape}; it must have the result's, {shape}."
            )
    backend = _backend.current()
    layers = _Experts(
        w_in,
        w_out,
        _checked_biases(b_in, "b_in", matrices, n_axis),
        _checked_biases(b_out, "b_out", (w_out,), n_axis),
        activation,
        partial(product, backend=backend, transpose_b=transposed, dtype=dtype, precision=precision),
        default_dtype(tokens[0], matrices[0]) if dtype is None else arguments.dtype(dtype, "dtype"),
        out_dtype,
        backend,
    )
    y = by_shards(layers, tokens, jax.tree.leaves(w_in)[0], n_axis, count)
    return y if sharding is None else jax.sharding.reshard(y, sharding)


@dataclass(frozen=True)
class _Experts:
    """The layer as a function of tokens that are routed together, in the rows of matrices."""

    w_in: Any
    w_out: Any
    b_in: tuple[jax.Array, ...]  # none, or one for each matrix
    b_out: tuple[jax.Array, ...]
    activation: Callable[..., Any]
    times: Callable[..., Product]
    hidden_dtype: np.dtype  # which is also the default `out_dtype`
    out_dtype: Any
    backend: Backend

    def __call__(
        self, x: jax.Array, experts: jax.Array, gates: jax.Array, add_to: jax.Array | None = None
    ) -> jax.Array:
        routes = route(experts, gates, self.w_out.shape[0])
        # Gates could carry a hidden layer of any other type out of its range.
        has_range = self.hidden_dtype.name in ("bfloat16", "float32", "float64")
        if has_range and not (self.b_out or isinstance(self.w_out, Quantized)):
            return run(partial(self._gated_early, x, routes, add_to), self.backend)
        rows = run(partial(self._gated_late, x, routes), self.backend)
        total = scattered(rows, routes.slots, rounding.wide_float(rows.dtype).name)
        if add_to is not None:
            return added(total, add_to, self.out_dtype)
        return rounding.round_results(total, self.out_dtype, self.hidden_dtype)

    def _gated_early(self, x: jax.Array, routes: Routes, add_to: jax.Array | None) -> jax.Array:
        """The gates multiply the hidden layer, so that a backward needs no rows of the result."""

        def gated(hidden: Any) -> jax.Array:
            (wide,) = rounding.widen(
                [hidden.dequantize() if isinstance(hidden, Quantized) else hidden]
            )
            return wide * routes.gates[:, None].astype(rounding.wide_float(wide.dtype))

        rows = self._second(x, routes, gated)
        spec = replace(rows.spec, scatters=True, has_slots=True)
        factors = [*rows.factors, routes.tokens[None, :, None], routes.slots[None]]
        tokens = replace(rows, spec=spec, factors=factors)
        return layer(tokens, self.backend, None, self.out_dtype, add_to, _whole_rows(x))

    def _gated_late(self, x: jax.Array, routes: Routes) -> jax.Array:
        """Returns each row's term of the result."""
        rows = self._second(x, routes, lambda hidden: hidden)

        def gated(y: jax.Array) -> jax.Array:
            (y,) = self._with_biases(rounding.widen([y]), self.b_out, routes, rows)
            has_expert = routes.experts[:, None] < self.w_out.shape[0]
            return jnp.where(has_expert, y * routes.gates[:, None].astype(y.dtype), 0)

        is_narrow = self.hidden_dtype == jnp.bfloat16 and self.out_dtype in (None, jnp.bfloat16)
        stored = jnp.bfloat16 if is_narrow else rounding.wide_float(self.hidden_dtype)
        return layer(rows, self.backend, gated, stored, None, _whole_rows(x))

    def _second(self, x: jax.Array, routes: Routes, finish: Callable[[Any], Any]) -> Product:
        """Returns the second product, on the hidden layer as `finish` leaves it."""
        sizes = routes.group_sizes
        dense = self.times(x, self.w_in, names=("x", "w_in"))
        first = in_groups(dense, sizes, routes.tokens)
        factors = [*first.factors, routes.slots[None]]
        first = replace(first, spec=replace(first.spec, has_slots=True), factors=factors)

        def hidden(*products: jax.Array) -> Any:
            y = activated(
                self.activation,
                self._with_biases(products, self.b_in, routes, first),
                routes.experts < self.w_out.shape[0],
                partial(self._first_row, dense, routes),
            )
            if not isinstance(y, jax.Array | Quantized):
                return y  # which `after_activation` refuses
            if y.shape[:-1] != routes.tokens.shape:
                raise ValueError(
                    f"The activation gave shape {y.shape} for {routes.tokens.shape[0]} rows. It "
                    "must give (rows, hidden), and what it closes over must broadcast over rows."
                )
            return finish(y)

        def times_weights(y: Any) -> Product:
            return in_groups(self.times(y, self.w_out, names=("the hidden layer", "w_out")), sizes)

        return after_activation(first, hidden, self.backend, times_weights)

    def _first_row(self, dense: Product, routes: Routes) -> list[jax.Array]:
        """Returns the activation's arguments in the first row, which XLA computes ahead."""
        in_xla = replace(self, backend=Backend("xla"))
        routes = routes._replace(experts=routes.experts[:1], tokens=routes.tokens[:1])
        row = in_groups(dense, routes.group_sizes, routes.tokens)
        wide = rounding.wide_float(row.spec.accumulate)
        return layer(
            row, in_xla.backend, lambda *ys: in_xla._with_biases(ys, self.b_in, routes, row), wide
        )

    def _with_biases(
        self, products: Any, biases: tuple[jax.Array, ...], routes: Routes, bare: Product
    ) -> list[jax.Array]:
        add = partial(with_bias, routes=routes, spec=bare.spec, backend=self.backend)
        return list(map(add, products, biases) if biases else products)


def _whole_rows(x: jax.Array) -> NamedSharding | None:
    """Shards the second product, so that weights are gathered along the tokens' mesh axes."""
    return explicit_sharding(jax.typeof(x).sharding.mesh, ())


def _checked_tokens(x: Any, experts: Any, gates: Any) -> list[jax.Array]:
    x, experts = arguments.array(x, "x"), integers(experts, "experts")
    gates = arguments.array(gates, "gates")
    if not is_float(gates.dtype):
        raise TypeError(f"gates has dtype {gates.dtype}; it must be a float array.")
    if not (x.ndim == experts.ndim > 0 and x.shape[:-1] == experts.shape[:-1]):
        raise ValueError(
            f"x has shape {x.shape} and experts {experts.shape}. They must be (..., D) and "
            "(..., k), with the same leading axes. For one expert a token, give experts[..., None]."
        )
    if gates.shape != experts.shape:
        raise ValueError(
            f"gates has shape {gates.shape}; it must have that of experts, {experts.shape}. Give "
            "the gates of the chosen experts only, as lax.top_k returns them."
        )
    return [x, experts, gates]


def _expert_count(w_in: Any, w_out: Any, transposed: bool) -> int:
    if isinstance(w_out, tuple):
        raise TypeError("w_out is a tuple; give one array or Quantized. Only w_in may be a pair.")
    counts = group_count(w_in, "w_in", transposed), group_count(w_out, "w_out", transposed)
    if counts[0] != counts[1]:
        raise ValueError("w_in has {} experts and w_out {}; they must match.".format(*counts))
    if not counts[0]:
        raise ValueError("w_in and w_out have no experts; give at least one.")
    return counts[0]


def _checked_biases(
    value: Any, name: str, matrices: tuple[Any, ...], n_axis: int
) -> tuple[jax.Array, ...]:
    if value is None:
        return ()
    biases, shape = arguments.arrays(value, name), shape_of(matrices[0], "The weights")
    wanted = [(shape[0], shape[n_axis])] * len(matrices)
    if (given := [bias.shape for bias in biases]) != wanted:
        raise ValueError(
            f"{name} has shape {' and '.join(map(str, given))}; give "
            f"{' and '.join(map(str, wanted))}, with a row for each expert."
        )
    return tuple(biases)
