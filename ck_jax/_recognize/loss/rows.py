"""Rewrites all that reads the logits as small steps on each row's statistics.

Each value as wide as the logits `z` must have one of a few forms, in which `r` is one number for
each row. That number stands for the value, and the reductions of each form are known:

    form            its reductions
    z + r           a maximum, a sum, or a gather of one class for each row
    exp(z + r)      the logarithm of its sum
    t * (z + r)     its sum, where the target `t` tells only whether a class is the row's label
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._fusion import steps
from ck_jax._fusion.dtypes import accumulate_type
from ck_jax._fusion.trace import Function, Step, Value, ancestors, free_values, makers_of, splice
from ck_jax._ops.loss.pointwise import evaluate, separated
from ck_jax._recognize.editor import is_float_cast

_KEEP_ZEROS = ("convert_element_type", "mul", "neg")


class Statistics(NamedTuple):
    """The values of the op's `Statistics`, and of two that follow from them."""

    peak: Value
    log_sum: Value
    chosen: Value
    mean: Value
    base: Value  # the peak where that is finite, and otherwise 0
    squared: Value  # the log-sum-exp


@dataclass(frozen=True, eq=False)
class Reduced:
    function: Function  # which reads the statistics, and no longer the logits
    statistics: Statistics
    labels: Value
    has_mean: bool
    replaced: Sequence[Step]


class _Form(NamedTuple):
    kind: Literal["shifted", "exponential", "sum of exponentials", "terms"]
    # The sum of the terms, or the summands of `r`, with size 1 in place of the classes. These stay
    # apart, since a large maximum would absorb the logarithm that is subtracted after it.
    rows: Sequence[Value]
    sign: int = 1  # of `z`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows[0].shape


def unshifted(value: Value, makers: Mapping[Value, Step]) -> Value:
    """Returns the `z` of which `value` is a cast and shifted copy."""
    step = makers.get(value)
    is_shift = step and step.name == "sub" and _row_constant(step.inputs[1], makers) is not None
    if step and (is_float_cast(step) or is_shift) and step.inputs[0].shape == value.shape:
        return unshifted(step.inputs[0], makers)
    return value


def reduced(function: Function, logits: Value) -> Reduced | None:
    """Returns None if some reader of the logits has no such form, or none picks a label."""
    dtype = accumulate_type(logits.dtype)
    start, (zero,) = splice(lambda z: [jnp.zeros_like(z[..., :1], dtype)], [logits])
    _, (row,) = splice(lambda r: [r[..., 0]], [zero])
    statistics = Statistics(*(Value(row.aval) for _ in Statistics._fields))
    rewriter = _Rewriter(function, logits, statistics, start, {logits: _Form("shifted", [zero])})
    if not all(map(rewriter.add, function.steps)) or rewriter.labels is None:
        return None
    if not rewriter.forms.keys().isdisjoint(function.outputs):
        return None
    small = replace(function, steps=rewriter.steps)
    return Reduced(small, statistics, rewriter.labels, rewriter.has_mean, rewriter.replaced)


@dataclass
class _Rewriter:
    function: Function
    logits: Value
    statistics: Statistics
    steps: list[Step]
    forms: dict[Value, _Form]
    replaced: list[Step] = field(default_factory=list)
    labels: Value | None = None
    source_of_labels: Any = None  # which every pick must share
    has_mean: bool = False

    def __post_init__(self) -> None:
        self.makers = makers_of(self.function.steps)
        self.classes, self.wide = self.logits.shape[-1], self.statistics.peak.aval.dtype

    def add(self, step: Step) -> bool:
        """Returns whether the step can do without the logits."""
        if self.forms.keys().isdisjoint(step.inputs):
            self.steps.append(step)
            return True
        self.replaced.append(step)
        wide = [value for value in step.inputs if value in self.forms]
        if len(wide) > 1 or len(step.outputs) > 1 or step.body is not None:
            return False
        form = self.forms[wide[0]]
        if is_float_cast(step) or step.name == "copy":
            return self._continue(step, form)
        if step.name == "stop_gradient" and form.kind == "shifted":
            return self._is_only_a_peak(step) and self._continue(step, form, lax.stop_gradient)
        if form.kind == "sum of exponentials":
            return self._after_sum(step, form)
        if steps.is_reshape(step) and step.outputs[0].shape[-1:] == (self.classes,):
            shape = (*step.outputs[0].shape[:-1], 1)
            return self._continue(step, form, lambda r: r.reshape(shape))
        after = {"shifted": self._after_shifted, "terms": self._after_terms}
        return after.get(form.kind, self._after_exponential)(step, form)

    def _after_shifted(self, step: Step, form: _Form) -> bool:
        rows, sign = self.statistics, form.sign
        if step.name == "neg":
            return self._continue(step, form._replace(sign=-sign), jnp.negative)
        if step.name in ("add", "sub") and (other := self._other_row(step)):
            other = other if step.name == "add" else self._emit(step, jnp.negative, other)
            form = form._replace(rows=[*form.rows, other])
            if step.name == "sub" and step.inputs[1] in self.forms:
                return self._continue(step, form._replace(sign=-sign), jnp.negative)
            return self._continue(step, form)
        if step.name == "exp" and sign > 0:
            return self._continue(step, form._replace(kind="exponential"))
        if step.name == "reduce_max" and sign > 0 and _reduces_classes(step):
            return self._finish(step, jnp.asarray, self._shifted(step, form, rows.peak))
        if step.name == "reduce_sum":
            self.has_mean = True
            mean = self._mean(step, form)
            total = self._emit(step, lambda mean: self.classes * mean, mean)
            return self._after_terms(step, _Form("terms", [total]))
        if step.name == "gather":
            return self._gathered(step, form)
        return step.name in ("mul", "select_n") and self._weighted(step, form)

    def _after_exponential(self, step: Step, form: _Form) -> bool:
        is_sum = step.name == "reduce_sum" and _reduces_classes(step)
        return is_sum and self._continue(step, form._replace(kind="sum of exponentials"))

    def _after_sum(self, step: Step, form: _Form) -> bool:
        def logarithm(base: jax.Array, log_sum: jax.Array) -> jax.Array:
            return base + log_sum.reshape(base.shape)

        if step.name == "log":
            rows = self.statistics
            return self._finish(step, logarithm, self._shifted(step, form, rows.base), rows.log_sum)
        return (step.name == "abs" or keeps_order(step)) and self._continue(step, form)

    def _after_terms(self, step: Step, form: _Form) -> bool:
        if step.name == "neg":
            return self._continue(step, form, jnp.negative)
        if step.name == "mul" and (other := self._other_row(step)):
            return self._continue(step, form, jnp.multiply, other)
        axes = step.eqn.params.get("axes", ())
        is_sum = step.name == "reduce_sum" and len(form.shape) - 1 in axes
        return is_sum and self._finish(step, lambda terms: terms.sum(axes), *form.rows)

    def _gathered(self, step: Step, form: _Form) -> bool:
        """Keeps what the gather's mode gives for a label out of range, with its gradient."""
        source, mode = _gathered_labels(step, self.makers), step.eqn.params["mode"].name
        if source is None or mode not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
            return False
        filling = step.eqn.params["fill_value"]

        def picked(y: jax.Array, labels: jax.Array) -> jax.Array:
            if mode == "CLIP":
                return y
            outside = jnp.nan if filling is None else filling
            outside = outside if mode == "FILL_OR_DROP" else lax.stop_gradient(y)
            return jnp.where(self._is_class(labels.reshape(y.shape)), y, outside)

        is_own = self._take_labels(
            step, (source, "clipped"), partial(self._as_labels, True), source
        )
        chosen = self._shifted(step, form, self.statistics.chosen)
        return is_own and self._finish(step, picked, chosen, source)

    def _weighted(self, step: Step, form: _Form) -> bool:
        """Takes `target * x`, or `where(is_label, x, 0)`."""
        is_selection = step.name == "select_n"
        target, *rest = (value for value in step.inputs if value not in self.forms)
        if is_selection and not (step.inputs[1:2] == rest and _is_zero(rest[0], self.makers)):
            return False
        found = _target(self.function, target, self.makers)
        if found is None or step.outputs[0].shape != (*form.shape[:-1], self.classes):
            return False
        function, before, source = found
        is_sparse = all(steps.only_arranges(s) or s.name in _KEEP_ZEROS for s in function.steps)
        if is_selection and not all(map(steps.is_free, function.steps)):
            return False
        self.has_mean |= not is_sparse
        self.steps += [s for s in before.steps if s not in self.function.steps]
        labels = self._emit(step, partial(_spread, source.dims, form.shape), source.value)

        def terms(chosen: Any, mean: Any, labels: Any, *leaves: Any) -> jax.Array:
            chosen = jnp.where(self._is_class(labels), chosen, 0)
            on, off = (
                evaluate(function, jnp.full_like(mean, is_label, bool), *leaves)[0].astype(
                    self.wide
                )
                for is_label in (True, False)
            )
            # XLA too makes a selection of a one-hot factor, so that 0 hides an infinite logit.
            return on * chosen if is_sparse else (on - off) * chosen + off * self.classes * mean

        chosen, mean = self._shifted(step, form, self.statistics.chosen), self._mean(step, form)
        total = self._emit(step, terms, chosen, mean, labels, *before.outputs)
        key = source, form.shape
        is_own = self._take_labels(step, key, partial(self._as_labels, False), labels)
        return is_own and self._continue(step, _Form("terms", [total]))

    def _shifted(self, at: Step, form: _Form, statistic: Value) -> Value:
        """Returns `z + r` for one `z` of each row, added in the program's order."""

        def shifted(z: jax.Array, *rows: jax.Array) -> jax.Array:
            return reduce(jnp.add, rows, (z if form.sign > 0 else -z).reshape(form.shape))

        return self._emit(at, shifted, statistic, *form.rows)

    def _mean(self, at: Step, form: _Form) -> Value:
        """Returns that of `z + r`. The peak meets `r` first, since the two tend to cancel."""

        def added(peak: jax.Array, mean: jax.Array) -> jax.Array:
            return peak + (mean if form.sign > 0 else -mean).reshape(peak.shape)

        rows = self.statistics
        return self._emit(at, added, self._shifted(at, form, rows.base), rows.mean)

    def _take_labels(self, step: Step, key: Any, fn: Callable[..., Any], source: Value) -> bool:
        varying = (value.aval.manual_axis_type.varying for value in (source, self.logits))
        if self.labels is None and frozenset.issubset(*varying):
            self.labels, self.source_of_labels = self._emit(step, fn, source), key
        return self.source_of_labels == key

    def _is_class(self, labels: jax.Array) -> jax.Array:
        return (labels >= 0) & (labels <= min(self.classes - 1, jnp.iinfo(labels.dtype).max))

    def _as_labels(self, clips: bool, labels: jax.Array) -> jax.Array:
        labels = labels.reshape(self.logits.shape[:-1])
        outside = jnp.where(labels < 0, 0, self.classes - 1) if clips else -1
        return jnp.where(self._is_class(labels), labels.astype(jnp.int32), outside).astype(
            jnp.int32
        )

    def _is_only_a_peak(self, step: Step) -> bool:
        """The peak has no gradient in any case."""
        readers = (other for other in self.function.steps if step.outputs[0] in other.inputs)
        return all(reader.name == "reduce_max" for reader in readers)

    def _other_row(self, step: Step) -> Value | None:
        """Returns the operand beside the wide one, if it has one number for each row."""
        (wide,), (other,) = (
            [v for v in step.inputs if (v in self.forms) == is_wide] for is_wide in (True, False)
        )
        source = _row_constant(other, self.makers)
        if source is None or wide.shape != step.outputs[0].shape:
            return None
        shape = self.forms[wide].shape
        return self._emit(
            step, lambda y: _spread(source.dims, shape, y).astype(self.wide), source.value
        )

    def _emit(
        self, at: Step, fn: Callable[..., jax.Array], *inputs: Value, result: Sequence[Value] = ()
    ) -> Value:
        def located(*args: jax.Array) -> list[jax.Array]:
            with at.source():
                return [fn(*args)]

        new, (value,) = splice(located, inputs, result)
        self.steps += new
        return value

    def _continue(self, step: Step, form: _Form, fn: Any = None, *others: Value) -> bool:
        rows = [self._emit(step, fn, row, *others) if fn else row for row in form.rows]
        self.forms[step.outputs[0]] = form._replace(rows=rows)
        return True

    def _finish(self, step: Step, fn: Callable[..., jax.Array], *inputs: Value) -> bool:
        aval = step.outputs[0].aval
        self._emit(
            step,
            lambda *xs: fn(*xs).astype(aval.dtype).reshape(aval.shape),
            *inputs,
            result=step.outputs,
        )
        return True


def keeps_order(step: Step) -> bool:
    """Whether the step only gives its operand's elements another shape."""
    is_move = steps.is_reshape(step) or steps.is_broadcast(step)
    return is_move and step.inputs[0].aval.size == step.outputs[0].aval.size


def _reduces_classes(step: Step) -> bool:
    return [*step.eqn.params["axes"]] == [len(step.inputs[0].shape) - 1]


class _Source(NamedTuple):
    """A value before any broadcasts, and for each of its axes the axis that it becomes."""

    value: Value
    dims: tuple[int, ...]


def _source(value: Value, makers: Mapping[Value, Step]) -> _Source:
    step = makers.get(value)
    if step is None or not (steps.is_broadcast(step) or step.name == "pvary"):
        return _Source(value, tuple(range(len(value.shape))))
    source, dims = _source(step.inputs[0], makers)
    placed = step.eqn.params.get("broadcast_dimensions", range(len(value.shape)))
    return _Source(source, tuple(placed[dim] for dim in dims))


def _row_constant(value: Value, makers: Mapping[Value, Step]) -> _Source | None:
    source = _source(value, makers)
    spans_classes = source.dims[-1:] == (len(value.shape) - 1,) and source.value.shape[-1] != 1
    return None if spans_classes else source


def _spread(dims: Sequence[int], shape: Sequence[int], x: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(x, shape, dims)


def _is_zero(value: Value, makers: Mapping[Value, Step]) -> bool:
    value = _source(value, makers).value
    if (step := makers.get(value)) and step.name == "convert_element_type":
        return _is_zero(step.inputs[0], makers)
    return value.constant is not None and not value.shape and bool(value.constant == 0)


def _counts(value: Value, axis: int, size: int, makers: Mapping[Value, Step]) -> bool:
    """Whether `value` is the position along `axis`, in a type that holds `size` of them."""
    source, dims = _source(value, makers)
    step = makers.get(source)
    if step is None or step.name != "iota" or not jnp.issubdtype(source.aval.dtype, jnp.integer):
        return False
    own = step.eqn.params["dimension"]
    return (dims[own], source.shape[own]) == (axis, size) and size - 1 <= jnp.iinfo(
        source.dtype
    ).max


def _target(
    function: Function, target: Value, makers: Mapping[Value, Step]
) -> tuple[Function, Function, _Source] | None:
    """Returns the target as a function of `class == label`, that for its leaves, and the labels."""
    if not target.shape:
        return None
    axis, classes = len(target.shape) - 1, target.shape[-1]
    body = ancestors(function.steps, [target])
    for step in (s for s in body if s.name == "eq" and s.outputs[0].shape == target.shape):
        for positions, labels in (step.inputs, step.inputs[::-1]):
            source = _row_constant(labels, makers)
            if source is None or not _counts(positions, axis, classes, makers):
                continue
            parts = separated(Function((), body, [target]), step.outputs[0])
            if parts and all(leaf.shape[-1:] in ((), (1,)) for leaf in parts[1].outputs):
                return parts[0].function, parts[1], source
    return None


def _gathered_labels(gather: Step, makers: Mapping[Value, Step]) -> Value | None:
    """Returns the labels, in the order of the tokens, if the gather takes a class from each row."""
    (logits, indices), params = gather.inputs, gather.eqn.params
    numbers, tokens = params["dimension_numbers"], logits.shape[:-1]
    spanned = [axis for axis, size in enumerate(tokens) if size != 1]
    if set(params["slice_sizes"]) != {1} or math.prod(indices.shape[:-1]) != math.prod(tokens):
        return None
    if [*numbers.start_index_map] == [len(tokens)]:
        pairs = sorted(
            zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        )
        return indices if [axis for _, axis in pairs if axis in spanned] == spanned else None
    joined = makers.get(indices)
    if [*numbers.start_index_map] != [*range(len(logits.shape))] or not joined:
        return None
    if joined.name != "concatenate" or len(joined.inputs) != len(logits.shape):
        return None
    *rows, labels = joined.inputs
    body = ancestors(dict.fromkeys(makers.values()), rows)
    if free_values(body, rows) or any(step.eqn.effects for step in body):
        return None
    with jax.ensure_compile_time_eval():
        given = np.reshape(Function((), body, rows)(), (len(rows), *tokens))
    return labels if np.array_equal(given, np.indices(tokens)) else None
