"""Says what one equation computes: its op, its types, what it fuses, and its products' FLOPs."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn

from ck_jax._plan.attention.spec import AttentionSpec
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._programs.program import MOMENTS, Program

_STATISTICS = ("sum", "mean", *MOMENTS)
# Casts show in the types, and comparisons in the selections that they feed.
_UNLISTED = frozenset(("input", "constant", "convert", "eq", "ne", "lt", "le", "gt", "ge"))


class Work(NamedTuple):
    op: str
    types: str
    fused: str = ""
    flops: int = 0


def elements(shape: Sequence[Any]) -> int:
    """Multiplies the sizes. A symbolic one counts as 1."""
    return math.prod(int(size) for size in shape if not is_symbolic_dim(size))


def describe(eqn: JaxprEqn) -> Work:
    """Describes a call of ours, or one of XLA's products."""
    inputs: list[Any] = [x.aval for x in eqn.invars]
    outputs = [y.aval for y in eqn.outvars]
    operation = eqn.params.get("operation")
    if operation is None:
        types = f"{_type(inputs[0])}, {_type(inputs[1])}"
        op = "conv" if eqn.primitive.name == "conv_general_dilated" else eqn.primitive.name
        return Work(op, types, flops=_product_flops(eqn, inputs[0], inputs[1], outputs[0]))
    if operation.name == "gemm":
        return _gemm(operation.spec, inputs, outputs)
    if operation.name == "conv":
        return _conv(operation.spec, inputs, outputs)
    if operation.name == "attention":
        return _attention(operation.spec, inputs)
    if operation.name == "rearrange":
        return Work(operation.direction, f"{_type(inputs[0])} -> {_type(outputs[0])}")
    program, largest = operation.program, max(inputs, key=lambda aval: elements(aval.shape))
    called = eqn.params["backend"].op if operation.name == "norm" else None
    types = _type(largest) + _result_types(largest, outputs)
    return Work(called or operation.name, types, _fused(program, _normalization(program)))


def _gemm(spec: GemmSpec, inputs: Sequence[Any], outputs: Sequence[Any]) -> Work:
    roles = spec.by_role(inputs)
    a, b = roles.a, roles.b[0]
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    n = b.shape[-2 if spec.transpose_b else -1]
    left, right = _matrix(spec, a, spec.transpose_a), _matrix(spec, b, spec.transpose_b)
    features = [spec.gating, "scales" if roles.a_scale or roles.b_scales else None]
    features += ["gather" if spec.gathers else None, "combine" if spec.scatters else None]
    rows, columns = a.shape[-2:]
    if roles.routing:  # a row meets the matrix of one group
        batch = jnp.broadcast_shapes(batch[:-1], *(x.shape[:-3] for x in roles.routing.given))
        rows = rows if roles.routing.rows is None else roles.routing.rows.shape[-2]
    return Work(
        "grouped_gemm" if spec.ragged else "gemm",
        f"{left} @ {right}{_result_types(a, outputs)}",
        ", ".join(filter(None, (*features, _fused(spec.epilogue)))),
        2 * len(roles.b) * elements((*batch, rows, columns, n)),
    )


def _conv(spec: GemmSpec, inputs: Sequence[Any], outputs: Sequence[Any]) -> Work:
    windows, (a, b) = spec.windows, inputs[:2]
    assert windows is not None
    is_kernel_given = windows.roles.b == "kernel"
    weights = (b.shape if is_kernel_given else spec.accumulator_shape([a.shape, b.shape]))[-2:]
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def unmerged(aval: Any, role: str) -> str:
        *outer, rows, columns = aval.shape
        field = {"image": "size", "kernel": "taps", "output": "windows"}[role]
        sizes = [getattr(axis, field) for axis in windows.axes]
        if role == "kernel":
            outer = list(itertools.dropwhile(lambda size: size == 1, outer))
            sizes.append(rows // windows.taps)
        return _type(aval, (*outer, *sizes, columns))

    return Work(
        {"forward": "conv", "image_gradient": "conv_transpose"}.get(windows.kind, "conv_weights"),
        ", ".join(map(unmerged, (a, b), windows.roles)) + _result_types(a, outputs),
        _fused(spec.epilogue),
        2 * elements((*batch, windows.count, *weights)),
    )


def _attention(spec: AttentionSpec, inputs: Sequence[Any]) -> Work:
    """Counts the products that plain JAX would run, which skips no tile and recomputes none."""
    q, k, v = inputs[:3]
    lead = jnp.broadcast_shapes(*(x.shape[:-4] for x in inputs))
    scores = elements((*lead, *q.shape[-4:-1], k.shape[-3]))
    passes = {"forward": 1, "backward": 2, "captured": 0}[spec.kind]
    features = ["causal" * spec.is_causal, "mask" * bool(spec.mask), "dropout" * bool(spec.dropout)]
    return Work(
        "attention",
        f"{_type(q)}, {_type(k)}",
        ", ".join(filter(None, (*features, _fused(spec.score) if spec.score else ""))),
        2 * passes * scores * (elements(q.shape[-1:]) + elements(v.shape[-1:])),
    )


def _product_flops(eqn: JaxprEqn, lhs: Any, rhs: Any, result: Any) -> int:
    """Counts a multiplication and an addition for each term of each sum."""
    name, params = eqn.primitive.name, eqn.params
    if name == "conv_general_dilated":
        _, *summed = params["dimension_numbers"].rhs_spec
        terms = elements((*result.shape, *(rhs.shape[axis] for axis in summed)))
        # The zeros between the pixels of a dilated image, as in a stride's gradient, are no work.
        return 2 * terms // math.prod(params["lhs_dilation"])
    if name == "dot_general":
        (_, contracted), (_, batch) = params["dimension_numbers"]
        shared = (*contracted, *batch)
    else:  # each row of `lhs` meets only one group of `rhs`
        numbers = params["ragged_dot_dimension_numbers"]
        (_, contracted), (_, batch) = numbers.dot_dimension_numbers
        shared = (*contracted, *batch, *numbers.rhs_group_dimensions)
    columns = (size for axis, size in enumerate(rhs.shape) if axis not in shared)
    return 2 * elements((*lhs.shape, *columns))


def _dtype(aval: Any) -> str:
    return re.sub(r"^(b?f|u|i)(?:loat|int|nt)", r"\1", aval.dtype.name)


def _type(aval: Any, shape: Sequence[int] | None = None) -> str:
    return f"{_dtype(aval)}[{','.join(map(str, aval.shape if shape is None else shape))}]"


def _matrix(spec: GemmSpec, aval: Any, transposed: bool) -> str:
    """The type of a GEMM's operand, with K as one axis, and without leading axes of size 1."""
    rows = -2 - spec.contracted_batch
    batch = itertools.dropwhile(lambda size: size == 1, aval.shape[:rows])
    return _type(aval, (*batch, math.prod(aval.shape[rows:-1]), aval.shape[-1])) + ".T" * transposed


def _result_types(operand: Any, outputs: Sequence[Any]) -> str:
    """The types of the largest results, unless there is one and it has the type of `operand`."""
    size = max(elements(aval.shape) for aval in outputs)
    types = ",".join(_dtype(aval) for aval in outputs if elements(aval.shape) == size)
    return "" if types == _dtype(operand) else f" -> {types}"


def _normalization(program: Program) -> set[int]:
    """Finds the nodes that any forward norm has: its statistics, and the steps that apply them."""
    nodes = program.nodes
    statistics: set[int] = set()
    for root, node in enumerate(nodes):
        if node.op == "rsqrt" and not statistics:
            for k in program.ancestors([root]):
                if nodes[k].op in _STATISTICS or statistics.intersection(nodes[k].args):
                    statistics.add(k)
    squares = {nodes[k].args[0] for k in statistics if nodes[k].op in ("sum", "mean")}
    readers = {k for k, node in enumerate(nodes) if statistics.intersection(node.args)}
    centring = {k for k, node in enumerate(nodes) if node.op == "sub" and {*node.args} <= readers}
    return statistics | squares | readers | centring


def _fused(program: Program, own: set[int] | None = None) -> str:
    """Lists the steps of `program` but the op's `own`, in the order of their first use."""
    steps = (node.op for k, node in enumerate(program.nodes) if k not in (own or ()))
    counts = Counter(op.removesuffix("_n") for op in steps if op not in _UNLISTED)
    counts.update(result.reducer for result in program.results if result.summed)
    return ", ".join(op if count == 1 else f"{op}*{count}" for op, count in counts.items())
