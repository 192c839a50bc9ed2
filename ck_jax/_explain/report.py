"""The report, put together from a lowered program's equations and from what its ops noted."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from jax.extend.core import JaxprEqn

from ck_jax._backend import Inquiry, Note
from ck_jax._explain import remedies, table
from ck_jax._explain.describe import describe
from ck_jax._explain.jaxprs import Context, is_foreign
from ck_jax._explain.table import Row
from ck_jax._plan import sizes
from ck_jax._rules.primitives import is_call
from ck_jax._source import Line


@dataclass(frozen=True)
class Kernel:
    """One launch."""

    name: str
    source: str = field(repr=False)
    code: bytes = field(repr=False)
    grid: tuple[int, int, int]
    block: tuple[int, int, int]


@dataclass(frozen=True)
class Report:
    """What `explain` found. It prints as a table."""

    kernels: list[Kernel]
    fallbacks: list[str]
    advice: list[str]
    rows: list[Row] = field(repr=False)
    _text: str = field(repr=False)

    @property
    def flops(self) -> int:
        """The arithmetic of all matrix products and convolutions in one call, on all devices."""
        return table.total_flops(self.rows)

    @property
    def kernel_flops(self) -> int:
        """The part of `flops` that runs in kernels."""
        return table.total_flops(row for row in self.rows if row.reason is None)

    def __str__(self) -> str:
        return self._text


def compile_report(
    equations: Sequence[tuple[JaxprEqn, Context]], inquiry: Inquiry, caller: Line
) -> Report:
    """Makes the report. `inquiry` has the notes from tracing, and `caller` called `explain`."""
    rows = _merged([row for eqn, context in equations if (row := _row(eqn, context, inquiry))])
    kernels: list[Kernel] = []
    fallbacks, obstacles, advice = [*inquiry.fallbacks], [*inquiry.fallbacks], [*inquiry.advice]
    for call in (eqn for eqn, _ in equations if is_call(eqn)):
        outcome = _outcome(call)
        kernels += _kernels(outcome)
        fallbacks += outcome.fallbacks
        obstacles += [note for note in outcome.fallbacks if note.text != _why_call_fell_back(call)]
        advice += outcome.advice

    def located(notes: Iterable[Note]) -> list[Note]:
        return list(dict.fromkeys(Note(text, line or caller) for text, line in notes))

    text = table.render(
        rows,
        symbols=list(dict.fromkeys(kernel.name for kernel in kernels)),
        obstacles=located(obstacles),
        advice=located(advice),
        foreign=sorted({eqn.primitive.name for eqn, _ in equations if is_foreign(eqn)}),
    )
    return Report(kernels, _texts(fallbacks), _texts(advice), rows, text)


def _texts(notes: Iterable[Note]) -> list[str]:
    return list(dict.fromkeys(note.text for note in notes))


def _kernels(outcome: Inquiry) -> Iterator[Kernel]:
    # A call is lowered again for each stack from which it reads a layer, but it counts once.
    names = [tuple(launch.name for launch in plan.launches) for plan, _, _ in outcome.calls]
    for plan, code, shapes in dict(zip(names, outcome.calls, strict=True)).values():
        for launch, binary in zip(plan.launches, code, strict=True):
            x, y, z = (sizes.evaluate(size, shapes) for size in launch.grid)
            yield Kernel(launch.name, launch.source, binary, (x, y, z), (launch.block, 1, 1))


def _outcome(call: JaxprEqn) -> Inquiry:
    return call.params["backend"].inquiry


def _why_call_fell_back(call: JaxprEqn) -> str | None:
    """Returns why XLA runs the op itself. On a mesh, an epilogue may have an outcome of its own."""
    outcome, prefix = _outcome(call), f"{call.params['operation'].name}:"
    reasons = (note.text for note in outcome.fallbacks)
    return next((text for text in reasons if text.startswith(prefix) or not outcome.calls), None)


def _row(eqn: JaxprEqn, context: Context, inquiry: Inquiry) -> Row | None:
    """Returns the row of one equation, or None if it is foreign or runs on empty arrays."""
    if is_foreign(eqn):
        return None
    if is_call(eqn):
        launches = len([*_kernels(_outcome(eqn))])
        reason = _why_call_fell_back(eqn)
        if not (launches or reason):
            return None
    else:
        launches, reason = 0, _why_product_is_plain(eqn, context, inquiry)
    work = describe(eqn)
    return Row(
        *context.line,
        scope="/".join(context.scopes),
        phase=context.phase,
        op=work.op,
        types=work.types,
        fused=work.fused,
        reason=reason,
        depends_on_data=context.depends_on_data,
        count=context.trips,
        launches=launches * context.trips,
        flops=work.flops * context.trips * context.devices,
    )


def _why_product_is_plain(product: JaxprEqn, context: Context, inquiry: Inquiry) -> str:
    if context.phase == "tangent":
        return remedies.TANGENT
    if context.origin != "attention" and context.line in inquiry.left_by_fuse:
        return inquiry.left_by_fuse[context.line]
    if context.origin == "attention":
        return remedies.ATTENTION
    if context.origin == "op":
        is_chosen = context.line in inquiry.lines_under_xla
        return remedies.UNDER_XLA if is_chosen else remedies.BESIDE_THE_KERNEL
    if product.primitive.name == "conv_general_dilated":
        return remedies.PLAIN_CONVOLUTION
    return remedies.PLAIN_PRODUCT


def _merged(rows: Sequence[Row]) -> list[Row]:
    """Adds up equal rows. Scopes of a line that differ only in numbers, as layers do, are one."""

    def place(row: Row) -> tuple[object, ...]:
        return row.file, row.line, *re.split(r"\d+", row.scope)

    scopes: dict[tuple[object, ...], set[str]] = {}
    for row in rows:
        scopes.setdefault(place(row), set()).add(row.scope)
    names = {key: _common_scope(group) for key, group in scopes.items()}

    groups: dict[Row, list[Row]] = {}
    for row in rows:
        key = replace(row, scope=names[place(row)], count=0, launches=0, flops=0)
        groups.setdefault(key, []).append(row)
    return [
        replace(
            key,
            count=sum(row.count for row in group),
            launches=sum(row.launches for row in group),
            flops=sum(row.flops for row in group),
        )
        for key, group in groups.items()
    ]


def _common_scope(scopes: Iterable[str]) -> str:
    """Returns the scope with a star for each number that varies."""
    columns = zip(*(re.split(r"(\d+)", scope) for scope in scopes), strict=True)
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
