"""Rewrites all that reads the logits as small steps on each row's statistics.

Each value as wide as the logits `z` must have one of a few forms, in which `r` is one number for
each row. That number stands for the value, and the reductions of each form are known:

    form            its reductions
    z + r           a maximum, a sum, or a gather of one class for each row
    exp(z + r)      the logarithm of its sum
    t * (z + r)     its sum, where the target `t` tells only whether a class is the row's label
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._ops.loss.pointwise import evaluate
from ck_jax._programs import steps
from ck_jax._programs.dtypes import accumulate_type
from ck_jax._programs.function import Function, Step, Value, makers_of
from ck_jax._programs.shards import entries, reshape, sharded_like
from ck_jax._programs.trace import splice
from ck_jax._recognize.editor import is_float_cast
from ck_jax._recognize.loss.targets import gathered_labels, is_zero, one_hot_target, row_constant
from ck_jax._rules.sharding import conform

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
    is_shift = step and step.name == "sub" and row_constant(step.inputs[1], makers) is not None
    if step and (is_float_cast(step) or is_shift) and step.inputs[0].shape == value.shape:
        return unshifted(step.inputs[0], makers)
    return value


def reduced(function: Function, logits: Value) -> Reduced | None:
    """Returns None if some reader of the logits has no such form, or none picks a label."""
    dtype = accumulate_type(logits.dtype)
    start, (zero,) = splice(lambda z: [jnp.zeros_like(z.sum(-1, keepdims=True), dtype)], [logits])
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
        if moves_shards(step):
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
            return self._continue(step, form, lambda r: reshape(r, shape))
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
            return base + reshape(log_sum, base.shape)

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
        source, mode = gathered_labels(step, self.makers), step.eqn.params["mode"].name
        if source is None or mode not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
            return False
        filling = step.eqn.params["fill_value"]

        def picked(y: jax.Array, labels: jax.Array) -> jax.Array:
            if mode == "CLIP":
                return y
            outside = jnp.nan if filling is None else filling
            outside = outside if mode == "FILL_OR_DROP" else lax.stop_gradient(y)
            return jnp.where(self._is_class(sharded_like(reshape(labels, y.shape), y)), y, outside)

        is_own = self._take_labels(
            step, (source, "clipped"), partial(self._as_labels, True), source
        )
        chosen = self._shifted(step, form, self.statistics.chosen)
        return is_own and self._finish(step, picked, chosen, source)

    def _weighted(self, step: Step, form: _Form) -> bool:
        """Takes `target * x`, or `where(is_label, x, 0)`."""
        is_selection = step.name == "select_n"
        target, *rest = (value for value in step.inputs if value not in self.forms)
        if is_selection and not (step.inputs[1:2] == rest and is_zero(rest[0], self.makers)):
            return False
        found = one_hot_target(self.function, target, self.makers)
        if found is None or step.outputs[0].shape != (*form.shape[:-1], self.classes):
            return False
        function, before, source = found
        is_sparse = all(steps.only_arranges(s) or s.name in _KEEP_ZEROS for s in function.steps)
        if is_selection and not all(map(steps.is_free, function.steps)):
            return False
        self.has_mean |= not is_sparse
        self.steps += [s for s in before.steps if s not in self.function.steps]
        labels = self._emit(step, partial(source.spread, form.shape), source.value)

        def terms(chosen: Any, mean: Any, labels: Any, *leaves: Any) -> jax.Array:
            chosen = jnp.where(self._is_class(labels), chosen, 0)
            flags = (jnp.full_like(mean, is_label, bool) for is_label in (True, False))
            on, off = (evaluate(function, x, *leaves)[0].astype(self.wide) for x in flags)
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
            return reduce(jnp.add, rows, reshape(z if form.sign > 0 else -z, form.shape))

        return self._emit(at, shifted, statistic, *form.rows)

    def _mean(self, at: Step, form: _Form) -> Value:
        """Returns that of `z + r`. The peak meets `r` first, since the two tend to cancel."""

        def added(peak: jax.Array, mean: jax.Array) -> jax.Array:
            return peak + reshape(mean if form.sign > 0 else -mean, peak.shape)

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
        labels = reshape(labels, self.logits.shape[:-1])
        outside = jnp.where(labels < 0, 0, self.classes - 1) if clips else -1
        return jnp.where(self._is_class(labels), labels.astype(jnp.int32), jnp.int32(outside))

    def _is_only_a_peak(self, step: Step) -> bool:
        """The peak has no gradient in any case."""
        readers = (other for other in self.function.steps if step.outputs[0] in other.inputs)
        return all(reader.name == "reduce_max" for reader in readers)

    def _other_row(self, step: Step) -> Value | None:
        """Returns the operand beside the wide one, if it has one number for each row."""
        (wide,), (other,) = (
            [v for v in step.inputs if (v in self.forms) == is_wide] for is_wide in (True, False)
        )
        source = row_constant(other, self.makers)
        if source is None or wide.shape != step.outputs[0].shape:
            return None
        shape = self.forms[wide].shape
        return self._emit(step, lambda y: source.spread(shape, y).astype(self.wide), source.value)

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
        """Gives the step's result this form, with `fn` applied to each of its rows."""
        rows = [self._emit(step, fn, row, *others) if fn else row for row in form.rows]
        self.forms[step.outputs[0]] = form._replace(rows=rows)
        return True

    def _finish(self, step: Step, fn: Callable[..., jax.Array], *inputs: Value) -> bool:
        """Makes the step's result, which has no axis of classes, by `fn` of the `inputs`."""
        aval = step.outputs[0].aval

        def as_result(*xs: jax.Array) -> jax.Array:
            return conform(reshape(fn(*xs).astype(aval.dtype), aval.shape), aval)

        self._emit(step, as_result, *inputs, result=step.outputs)
        return True


def keeps_order(step: Step) -> bool:
    """Whether the step only gives its operand's elements another shape."""
    is_move = steps.is_reshape(step) or steps.is_broadcast(step)
    return is_move and step.inputs[0].aval.size == step.outputs[0].aval.size


def moves_shards(step: Step) -> bool:
    """Whether a reshape names a sharding other than the one that its operand's leads to."""
    if not (steps.is_reshape(step) and step.eqn.params.get("sharding")):
        return False
    _, (y,) = splice(lambda x: [reshape(x, step.outputs[0].shape)], step.inputs)
    return entries(y.aval) != entries(step.outputs[0].aval)


def _reduces_classes(step: Step) -> bool:
    return [*step.eqn.params["axes"]] == [len(step.inputs[0].shape) - 1]
