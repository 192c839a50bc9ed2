"""Each buffer's element at a `Site`, as C++ expressions over sizes that are kernel arguments."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ck_jax._plan.launch import Argument, Buffer, Pointer
from ck_jax._plan.rows.sweep import Sweep, Way
from ck_jax._plan.rows.views import Axes, Join, View, positions, spanned
from ck_jax._plan.sizes import Size, product
from ck_jax._programs import emit
from ck_jax._programs.index_map import IndexMap


@dataclass
class Indexing:
    """Writes those expressions, and collects the arguments and functions that they name."""

    sweep: Sweep
    slot_width: int  # the columns from one of a thread's vectors to its next
    generic: bool  # one text for any number of rows: every buffer has a row stride, if only of 0
    arguments: dict[str, Argument] = field(default_factory=dict)
    pointers: dict[str, Pointer] = field(default_factory=dict)
    functions: dict[Axes, str] = field(default_factory=dict)  # the members that `position` names

    def _argument(self, name: str, value: Size) -> str:
        self.arguments[name] = value
        return name

    def _runs(
        self, axes: Axes, buffer: Buffer, skipped: Collection[int], step: int
    ) -> Iterator[tuple[Axes, bool]]:
        """`axes` in runs that are one axis to the buffer, each with whether the buffer spans it."""
        own = spanned(buffer.shape)

        def key(axis: int) -> object:
            # Constant while both `axes` and `own` advance together.
            spans = axis in own and axis not in skipped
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

    def position(self, axes: Iterable[int]) -> str:
        """The name of a function from a site to its flat position over `axes`."""
        imagined = positions(self.sweep.task.shape, axes)
        key = spanned(imagined.shape)
        name = "position" + "".join(f"_{-axis}" for axis in key)
        flat = self._offset(name, imagined)
        self.functions[key] = (
            f"CK_DEVICE i32 {name}(const rows::Site& at) const {{ return {flat}; }}"
        )
        return name

    def _inside(self, index_map: IndexMap) -> str:
        return emit.inside(index_map, f"{self.position(index_map.axes)}(at)")

    def _indirect_terms(self, name: str, view: View) -> Iterator[str]:
        for k, index_map in enumerate(view.maps):
            index = emit.index(index_map, f"{self.position(index_map.axes)}(at)")
            if index_map.size > 1:
                yield self._scaled(
                    f"i64({index})", view.stored, index_map.axes[-1], f"{name}_map{k}"
                )
        if view.gathered is not None and (size := view.stored.shape[view.gathered]) != 1:
            index = f"i64(min(max(at.index, 0), {size} - 1))"
            yield self._scaled(index, view.stored, view.gathered, f"{name}_index")

    def address(
        self, name: str, buffer: Buffer, way: Way = "each", step: int = 1, *, writable: bool = False
    ) -> str:
        if isinstance(buffer, Join):
            within = self.address(f"{name}_within", buffer.within)
            beyond = self.address(f"{name}_beyond", buffer.beyond)
            return f"rows::either({self._inside(buffer.test)}, {within}, {beyond})"
        if isinstance(buffer, View):
            direct = self._offset(name, buffer.stored, skipped=buffer.indirect_axes)
            offset, buffer = (
                " + ".join([direct, *self._indirect_terms(name, buffer)]),
                buffer.stored,
            )
        else:
            offset = self._offset(name, buffer, way, step)
        self.pointers[name] = Pointer(buffer, writable)
        return f"{name} + ({offset}){' / 2' if buffer.dtype == 'int4' and writable else ''}"

    def existence(self, buffer: Buffer) -> str:
        """True at the sites that have an element in `buffer`."""
        if isinstance(buffer, Join):
            within, beyond = self.existence(buffer.within), self.existence(buffer.beyond)
            return f"rows::either({self._inside(buffer.test)}, {within}, {beyond})"
        maps = buffer.maps if isinstance(buffer, View) else ()
        return " && ".join(self._inside(m) for m in maps if not m.is_total) or "true"

    def _offset(
        self,
        name: str,
        buffer: Buffer,
        way: Way = "each",
        step: int = 1,
        skipped: Iterable[int] = (),
    ) -> str:
        """The offset of a site's element in `buffer`, along the axes that are not `skipped`."""
        terms, reduced = [], self.sweep.reduced(way)
        for index, axes in self._parts(way).items():
            all_runs = self._runs(axes, buffer, {*reduced, *skipped}, step)
            runs = [run for run, spans in all_runs if spans]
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
        if reduced and buffer.shape[reduced[-1]] != 1:
            part = "chunk" if way == "down" else "segment"
            terms.append(self._scaled(f"at.{part}", buffer, reduced[-1], f"{name}_{part}"))
        return " + ".join(terms) or "0"

    def ownership(self, name: str, buffer: Buffer, way: Way, step: int) -> str:
        """True at one of the sites that share an element of `buffer`."""
        conditions = ["at.offset + at.shift == 0"] if way == "across" else []
        for index, axes in self._parts(way).items():
            runs = self._runs(axes, buffer, self.sweep.reduced(way), step)
            for k, (run, spans) in enumerate(runs):
                if not spans or (run[-1] == -1 and step > 1):
                    coordinate = self._coordinate(index, axes, run, f"{name}_owner_{index}{k}")
                    conditions.append(f"{coordinate}{f' % {step}' if spans else ''} == 0")
        return " && ".join([*conditions, self.existence(buffer)]).removesuffix(" && true")
