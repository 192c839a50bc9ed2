"""Each buffer's element at a `Site`, as C++ expressions over sizes that are kernel arguments."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from ck_jax._plan.launch import Argument, Buffer
from ck_jax._plan.rows.sweep import Sweep, Way
from ck_jax._plan.rows.task import Axes, spanned
from ck_jax._plan.sizes import Size, product


@dataclass
class Indexing:
    sweep: Sweep
    slot_width: int  # the columns from one of a thread's vectors to its next
    generic: bool  # one text for any number of rows: every buffer has a row stride, if only of 0
    arguments: dict[str, Argument] = field(default_factory=dict)

    def _argument(self, name: str, value: Size) -> str:
        self.arguments[name] = value
        return name

    def _runs(self, axes: Axes, buffer: Buffer, way: Way, step: int) -> Iterator[tuple[Axes, bool]]:
        """`axes` in runs that are one axis to the buffer, each with whether the buffer spans it."""
        own = spanned(buffer.shape)

        def key(axis: int) -> object:
            # Constant while both `axes` and `own` advance together.
            spans = axis in own and axis not in self.sweep.reduced(way)
            return spans and (own.index(axis) - axes.index(axis), step > 1 and axis == -1)

        for run_key, run in itertools.groupby(axes, key):
            yield tuple(run), run_key is not False

    def _coordinate(self, index: str, axes: Axes, run: Axes, name: str) -> str:
        """The position along `run`, given the flat `index` over `axes`."""
        whole = "at.column()" if index == "column" else f"at.{index}"
        if run == axes:
            return whole
        size = self.sweep.task.size
        extent, inner, length = size(axes), size(axes[axes.index(run[-1]) + 1 :]), size(run)
        unsigned = "u32" if isinstance(extent, int) and extent < 2**32 else "u64"
        wraps = run[0] != axes[0]
        if index == "column" and isinstance(inner, int) and isinstance(length, int):
            # Columns are divided at every vector: so by constants, and if possible once a thread.
            if wraps:
                column = "at.base" if self.slot_width % (inner * length) == 0 else whole
                return f"i64({unsigned}({column}) / {inner} % {length})"
            if self.slot_width % inner == 0:
                return f"(i64({unsigned}(at.base) / {inner}) + at.shift / {inner})"
            return f"i64({unsigned}({whole}) / {inner})"
        value = f"{unsigned}({whole})"
        if inner != 1:
            value += f" / {unsigned}({self._argument(f'{name}_inner', inner)})"
        if wraps:
            value += f" % {unsigned}({self._argument(f'{name}_size', length)})"
        return f"i64({value})"

    def _parts(self, way: Way) -> dict[str, Axes]:
        """The indices that locate an element; one that a launch reduces over does not."""
        sweep = self.sweep
        parts = {"group": sweep.groups, "row": sweep.rows, "column": sweep.columns}
        parts.pop({"down": "row", "across": "column"}.get(way, ""), None)
        return parts

    def _scaled(self, coordinate: str, buffer: Buffer, axis: int, name: str) -> str:
        if axis == spanned(buffer.shape)[-1]:
            return coordinate
        stride = product(buffer.shape[len(buffer.shape) + axis + 1 :])
        return f"{coordinate} * {self._argument(f'{name}_stride', stride)}"

    def offset(self, name: str, buffer: Buffer, way: Way = "each", step: int = 1) -> str:
        terms = []
        for index, axes in self._parts(way).items():
            runs = [run for run, spans in self._runs(axes, buffer, way, step) if spans]
            if self.generic and index == "row" and runs in ([], [axes]):
                stride = product(buffer.shape[len(buffer.shape) + axes[-1] + 1 :]) if runs else 0
                terms.append(f"at.row * {self._argument(f'{name}_row_stride', stride)}")
                continue
            for k, run in enumerate(runs):
                label = f"{name}_{index}{k or ''}"
                coordinate = self._coordinate(index, axes, run, label)
                if run[-1] == -1 and step > 1:
                    coordinate = f"{coordinate} / {step}"
                terms.append(self._scaled(coordinate, buffer, run[-1], label))
        reduced = self.sweep.reduced(way)
        if reduced and buffer.shape[reduced[-1]] != 1:
            part = "chunk" if way == "down" else "segment"
            terms.append(self._scaled(f"at.{part}", buffer, reduced[-1], f"{name}_{part}"))
        return " + ".join(terms) or "0"

    def ownership(self, name: str, buffer: Buffer, way: Way, step: int) -> str:
        """True at one of the sites that share an element of `buffer`."""
        conditions = ["at.offset + at.shift == 0"] if way == "across" else []
        for index, axes in self._parts(way).items():
            for k, (run, spans) in enumerate(self._runs(axes, buffer, way, step)):
                if not spans or (run[-1] == -1 and step > 1):
                    coordinate = self._coordinate(index, axes, run, f"{name}_owner_{index}{k}")
                    conditions.append(f"{coordinate}{f' % {step}' if spans else ''} == 0")
        return " && ".join(conditions) or "true"
