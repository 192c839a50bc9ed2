"""Writes the rules by which Shardy propagates shardings through a custom call."""

from collections.abc import Hashable, Sequence
from typing import Any

from ck_jax._rules.operation import Labels, Shape


def batch_rule(operands: Sequence[Any], results: Sequence[Any], partitioned: int) -> str:
    """Returns the rule that shards the first `partitioned` axes alike, and keeps others whole."""

    def labelled(aval: Any) -> tuple[Shape, Labels]:
        return aval.shape, (*range(partitioned), *[None] * (aval.ndim - partitioned))

    return labelled_rule([*map(labelled, operands)], [*map(labelled, results)])


def labelled_rule(
    operands: Sequence[tuple[Shape, Labels]], results: Sequence[tuple[Shape, Labels]]
) -> str:
    """Returns the rule that shards axes with one label alike, and keeps those with none whole.

    A contracted label is not declared a reduction, for which Shardy might add a sum of its own.
    """
    factors: dict[Hashable, tuple[str, int]] = {}
    whole = []

    def factor(size: int, label: Hashable | None) -> str:
        index = len(factors)
        name = chr(ord("i") + index) if index < 18 else f"z_{index - 17}"
        if label is None:
            whole.append(name)
        return factors.setdefault(object() if label is None else label, (name, size))[0]

    before, after = (
        ", ".join(f"[{', '.join(map(factor, *array))}]" for array in arrays)
        for arrays in (operands, results)
    )
    sizes = ", ".join(f"{name}={size}" for name, size in factors.values())
    replicated = f" need_replication={{{', '.join(whole)}}}" if whole else ""
    return f"#sdy.op_sharding_rule<({before})->({after}) {{{sizes}}}{replicated}, custom>"
