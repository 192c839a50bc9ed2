"""Takes the function on the scores apart: into a scale, a mask whose tiles can be skipped, and
whatever remains."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax._recognize.attention.diagonals import Diagonals, constant
from ck_jax._recognize.attention.expressions import Evaluator, Expression
from ck_jax._recognize.editor import FLOATS

# Beside any score that a product gives in practice, such a filling has a weight of exactly 0, and
# so its tiles are worth skipping.
_HIDING = -1e9
_OFFSETS = ("add", "sub", "select_n", "min", "max")


class Condition(NamedTuple):
    flags: Expression
    is_negated: bool = False
    is_added: bool = False  # as 0 or -inf, so that a hidden score's cotangent passes


@dataclass(frozen=True)
class Scores:
    function: Expression  # of `scaled`
    scaled: Expression  # the product, times `scale`
    scale: float = 1.0
    conditions: Sequence[Condition] = ()  # all of which hold where a query sees a key
    is_causal: bool = False
    filling: float = -math.inf  # the score of a hidden key
    may_hide_all: bool = False  # whether the mask may leave a query no key
    is_mask_added: bool = False  # whether no selection stops any hidden score's cotangent

    @property
    def has_masked_empty_rows(self) -> bool:
        """Whether finite q and k may give a row that is all -inf, and hidden in part or whole."""
        may_be_infinite = bool(self.function.arrays) or _has_offsets(self.function)
        return self.may_hide_all or (may_be_infinite and (self.is_causal or bool(self.conditions)))

    @property
    def has_filling(self) -> bool:
        """Whether some key may be hidden by a finite score."""
        return self.filling > -math.inf and (self.is_causal or bool(self.conditions))

    def visible(self, evaluate: Evaluator) -> jax.Array:
        """Returns where all of the conditions hold."""
        return reduce(jnp.logical_and, (evaluate(c.flags) != c.is_negated for c in self.conditions))


def taken_apart(function: Expression, diagonals: Diagonals, has_dropout: bool) -> Scores:
    inner, conditions, filling = _unmasked(function)
    # A bias may well be as low as the filling. Then hidden keys count, and kernels would be slow.
    if filling is not None and (filling == -math.inf or not _has_offsets(inner)):
        masked = _masked(_scaled(inner), conditions, filling, diagonals)
        if not (has_dropout and masked.may_hide_all and filling != -math.inf):
            return masked
    return _scaled(function)


def _scaled(function: Expression) -> Scores:
    """Takes out a constant factor on the product, if nothing else reads that."""
    own = [x for x in function.walk() if x.reads_scores]
    scaled, scale = next(x for x in own if x.step is None), 1.0
    while len(readers := [x for x in own if scaled in x.operands]) == 1:
        (reader,) = readers
        is_first = reader.operands[0] is scaled
        is_scaling = reader.name == "mul" or (reader.name == "div" and is_first)
        factor = constant(reader.operands[is_first]) if is_scaling else None
        if factor is None or not 2**-20 < factor < 2**20:
            break
        scaled, scale = reader, scale * factor if reader.name == "mul" else scale / factor
    return Scores(function, scaled, scale)


def _has_offsets(function: Expression) -> bool:
    return any(x.reads_scores and x.name in _OFFSETS for x in function.walk())


def _unmasked(function: Expression) -> tuple[Expression, list[Condition], float | None]:
    """Returns the scores ahead of the last selections, those, and the one number that they fill."""
    conditions: list[Condition] = []
    filling = None
    while (found := _mask(function)) and filling in (None, found[2]):
        function, condition, filling = found
        conditions += _conjuncts(condition)
    return function, conditions, filling


def _mask(x: Expression) -> tuple[Expression, Condition, float] | None:
    """Takes apart `where(flags, scores, filling)`, or `scores + where(flags, 0, -inf)`."""
    if x.name == "add":
        for scores, offset in (x.operands, x.operands[::-1]):
            found = None if offset.reads_scores else _selection(offset)
            if found and constant(found[0]) == 0 and found[2] == -math.inf:
                return scores, found[1]._replace(is_added=True), found[2]
    return _selection(x)


def _selection(x: Expression) -> tuple[Expression, Condition, float] | None:
    if x.name == "convert_element_type" and x.operands[0].name == "select_n":
        return _selection(x.operands[0])
    if x.name != "select_n" or x.operands[0].value.dtype != "bool" or x.value.dtype not in FLOATS:
        return None
    flags, *cases = x.operands
    limit = max(_HIDING, float(jnp.finfo(x.value.aval.dtype).min) / 2)
    for is_negated, (hidden, shown) in enumerate((cases, cases[::-1])):
        if (filling := constant(hidden)) is not None and filling <= limit * (1 - 2**-7):
            return shown, Condition(flags, bool(is_negated)), filling
    return None


def _conjuncts(condition: Condition) -> Iterator[Condition]:
    flags, is_negated, is_added = condition
    if flags.name == "not":
        yield from _conjuncts(Condition(flags.operands[0], not is_negated, is_added))
    elif flags.name == ("or" if is_negated else "and"):
        for operand in flags.operands:
            yield from _conjuncts(Condition(operand, is_negated, is_added))
    else:
        yield condition


def _masked(
    scores: Scores, conditions: Sequence[Condition], filling: float, diagonals: Diagonals
) -> Scores:
    distances = diagonals.distances
    known = {
        c: flags != c.is_negated for c in conditions if (flags := diagonals.of(c.flags)) is not None
    }
    visible = np.ones(distances.shape, bool)
    for flags in known.values():
        visible &= flags
    is_causal = not visible[distances < 0].any()
    implied = distances >= 0 if is_causal else np.ones_like(visible)
    rest = [c for c in conditions if c not in known or not (known[c] | ~implied).all()]
    # Query i has the diagonals from i - (S - 1) to i.
    counts, keys = np.cumsum([0, *visible]), np.count_nonzero(distances <= 0)
    all_see = all(c in known for c in rest) and (counts[keys:] > counts[:-keys]).all()
    selects = any(x.reads_scores and x.name == "select_n" for x in scores.function.walk())
    return replace(
        scores,
        conditions=rest,
        is_causal=is_causal,
        filling=filling,
        may_hide_all=not all_see,
        is_mask_added=not selects and all(c.is_added for c in conditions),
    )
