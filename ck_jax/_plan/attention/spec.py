"""Describes everything about an attention call but its shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from ck_jax._programs.program import Program

T = TypeVar("T")

# The inputs of each program that the kernel supplies itself, before those that it loads.
GIVEN = {"score": 2, "mask": 0, "dropout": 0, "filling": 0}


class Saved(NamedTuple, Generic[T]):
    """Holds what a backward reads beside q, k and v. All but the first two are (..., B, H, T, 1).

    A probability is `exp((score - maximum) - log_sum)`. The two stay apart, since a bias of -1e30
    would swallow the second; with no score function, a forward may give their sum and 0. A query
    that sees no key has 0 and +inf, so that its probabilities are 0.
    """

    d_out: T  # (..., B, T, H, Dv), in the type of q
    out: T  # the same, in the forward's type. A kernel may find `delta` from it
    maximum: T
    log_sum: T
    delta: T  # sum(d_out * out), less the cotangent of the log-sum-exp


@dataclass(frozen=True)
class Operands(Generic[T]):
    """Holds a call's operands by role, in the order in which they are passed."""

    q: T  # (..., B, T, H, D)
    k: T  # (..., B, S, G, D)
    v: T  # (..., B, S, G, Dv)
    saved: Saved[T] | None
    captured: dict[str, tuple[T, ...]]  # of each program that there is


@dataclass(frozen=True)
class AttentionSpec:
    """Describes one pass of attention. All arrays have one rank, and q, k and v one type.

    pass         results
    "forward"    out (..., B, T, H, Dv), `maximum` and `log_sum`
    "backward"   the gradients of q, k and v
    "captured"   the gradients of some of the score function's operands

    With p for the probabilities, a score's cotangent is `p * (dropped(d_out @ v.T) - delta)`, where
    `dropped` clears the dropped entries and multiplies the others by `dropout_scale`.

    The programs run over the scores, (..., B, H, T, S). They have no index maps and no reductions,
    and count positions only along T and S. Axes before B come from `vmap`, and broadcast.
    """

    kind: Literal["forward", "backward", "captured"]
    scale: float  # positive and finite
    out_dtype: str  # of `out`, or of those three gradients: that of q, or the accumulate type
    is_causal: bool = False  # query i sees the keys up to i
    tf32: bool = False  # float32 may be rounded to 10 bits of fraction before it is multiplied
    deterministic: bool = True
    nan_if_empty: bool = False  # the output of a query whose scores are all -inf, in place of 0
    has_d_logsumexp: bool = False  # whether `delta` holds a cotangent of the log-sum-exp

    # In "captured": the gradients are also summed where j - i is the same, to (..., 1, T + S - 1).
    by_diagonal: bool = False

    # From a scaled product and the score's cotangent to the score. Then comes, in "backward", the
    # scaled product's cotangent. In "captured" come gradients, all summed along the same axes:
    # along S, along T, or along any of B and H.
    score: Program | None = None
    mask: Program | None = None  # whether the query sees the key
    dropout: Program | None = None  # whether the probability is kept
    dropout_scale: float = 1.0
    # The one score of all of a query's hidden keys, in place of -inf. It has no gradient. Kernels
    # are slow on a query whose visible scores are as low, or that has none.
    filling: Program | None = None

    @property
    def programs(self) -> dict[str, Program]:
        return {name: program for name in GIVEN if (program := getattr(self, name))}

    def by_role(self, operands: Sequence[T]) -> Operands[T]:
        rest = iter(operands)
        q, k, v = next(rest), next(rest), next(rest)
        saved = None if self.kind == "forward" else Saved(*(next(rest) for _ in Saved._fields))
        captured = {
            name: tuple(next(rest) for _ in program.inputs[GIVEN[name] :])
            for name, program in self.programs.items()
        }
        return Operands(q, k, v, saved, captured)
