"""The winners of `python -m ck_jax tune`, and their file.

An entry is a measurement of particular kernels. Its key is a hash of the call's buffers, its chip
and its first plan, and it names the winning plan by a hash too. Both leave out `slower_than_xla`,
the planner's guess that the measurement replaces. So an entry outlives a change to `auto`'s rules
or to the plans' order, and stops applying, rather than misleading, once those plans are gone.
"""

import contextlib
import functools
import hashlib
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._programs.dtypes import STORED_TYPES
from ck_jax._runtime import cache
from ck_jax._runtime.hashed_verdicts import HASHED_VERDICTS

VERSION = 1
_VERDICTS = (None, *HASHED_VERDICTS)
_CLEAR_WIN = 1.05  # a closer race says too little of another shape to overrule the planner
_ARRAY = re.compile(r"(\w+)\[([1-9]\d{0,17}(?:,[1-9]\d{0,17})*)\]")


class TuningFileError(ValueError):
    """The file of winners cannot be used."""


@dataclass(frozen=True)
class Winner:
    call: str  # as `describe` writes it
    plan: str  # the fingerprint of the fastest kernel
    microseconds: float
    xla_microseconds: float

    @property
    def xla_won(self) -> bool:
        return self.xla_microseconds < self.microseconds

    @property
    def is_clear(self) -> bool:
        faster, slower = sorted((self.microseconds, self.xla_microseconds))
        return slower > _CLEAR_WIN * faster

    @property
    def times(self) -> str:
        xla, ours = self.xla_microseconds, self.microseconds
        return f"XLA at {xla:g} us and the best kernel at {ours:g} us"


def path() -> Path:
    return cache.folder() / "tuning.json"


def _hash(*parts: object) -> str:
    """Hashes the parts' `repr`, so a new field of theirs needs `repr=False` to keep files valid."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def fingerprint(plan: Plan, verdict: str | None = None) -> str:
    """The name of `plan` in the file. Only the entries of version 0.1.0 include a verdict."""
    return _hash(replace(plan, slower_than_xla=verdict))


def key(
    first: Plan, buffers: Sequence[Buffer], arch: Architecture, verdict: str | None = None
) -> str:
    """The name in the file of the call whose best plan, before tuning, is `first`."""
    return _hash(replace(first, slower_than_xla=verdict), tuple(buffers), arch)


def _describe(buffers: Sequence[Buffer]) -> str:
    return " ".join(f"{b.dtype}[{','.join(map(str, b.shape))}]" for b in buffers)


def describe(operands: Sequence[Buffer], results: Sequence[Buffer]) -> str:
    """The types and shapes of a call, for people to read."""
    return f"{_describe(operands)} -> {_describe(results)}"


@functools.cache
def parse_call(call: str) -> tuple[tuple[Buffer, ...], tuple[Buffer, ...]]:
    """The operands and results that `describe` was given; none if it did not write this text."""
    buffers = tuple(
        Buffer(index, tuple(map(int, sizes.split(","))), dtype)
        for index, (dtype, sizes) in enumerate(_ARRAY.findall(call))
        if dtype in STORED_TYPES
    )
    count = call.partition(" -> ")[0].count("[")
    parts = buffers[:count], buffers[count:]
    return parts if describe(*parts) == call else ((), ())


def _parse_winner(entry: Mapping[str, Any]) -> Winner:
    names = entry["call"], entry["plan"]
    times = entry["microseconds"], entry["xla_microseconds"]
    if not all(isinstance(name, str) for name in names):
        raise TypeError("a winner's call and plan must be strings")
    if not all(type(time) in (int, float) and 0 <= time < math.inf for time in times):
        raise ValueError("a winner's times must be finite numbers, and not negative")
    return Winner(*names, *map(float, times))


def read(file: Path) -> dict[str, Winner]:
    """The winners by their keys; none if there is no such file."""
    try:
        content = json.loads(file.read_bytes())
        version = content["version"]
        if type(version) is not int or version < 1:
            raise ValueError("the version must be a positive integer")
        if version <= VERSION:
            return {name: _parse_winner(entry) for name, entry in content["winners"].items()}
    except FileNotFoundError:
        return {}
    except Exception as error:  # what the bytes can cause ranges up to a RecursionError
        raise TuningFileError(
            f"{file} cannot be read ({type(error).__name__}: {error}). Delete it and tune again."
        ) from error
    raise TuningFileError(
        f"{file} has format version {version}, and this ck_jax knows only version {VERSION}. "
        "Upgrade ck_jax, or delete the file and tune again."
    )


def add(winners: Mapping[str, Winner]) -> None:
    """Merges `winners` into the file. A reader sees either the old file or the new."""
    file = path()
    merged = {name: asdict(winner) for name, winner in (read(file) | dict(winners)).items()}
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    cache.publish(file, json.dumps({"version": VERSION, "winners": merged}, indent=1).encode())


@functools.lru_cache(maxsize=1)
def _read_once(file: Path, *identity: int) -> dict[str, Winner]:
    try:
        return read(file)
    except TuningFileError as error:
        warnings.warn(f"ck_jax is ignoring its tuning: {error}", RuntimeWarning, stacklevel=1)
        return {}


def current_winners() -> dict[str, Winner]:
    """The entries of the tuning file as it is now; none if it cannot be read."""
    with contextlib.suppress(OSError):
        status = path().stat()
        return _read_once(path(), status.st_ino, status.st_mtime_ns, status.st_size)
    return {}


def names_shapes(winners: Mapping[str, Winner], buffers: Sequence[Buffer]) -> bool:
    shapes = _describe(buffers)
    return any(winner.call.replace(" -> ", " ") == shapes for winner in winners.values())


def find(
    winners: Mapping[str, Winner],
    plans: Sequence[Plan],
    buffers: Sequence[Buffer],
    arch: Architecture,
) -> Winner | None:
    """The entry that was made when any of `plans` was the call's first."""
    keys = (key(plan, buffers, arch, verdict) for plan in plans for verdict in _VERDICTS)
    return next((winners[name] for name in keys if name in winners), None)


def position_of(winner: Winner, plans: Sequence[Plan]) -> int | None:
    """Where the winning plan is among `plans`, unless it is no longer generated."""
    names = ({fingerprint(plan, hashed) for hashed in _VERDICTS} for plan in plans)
    return next((k for k, known in enumerate(names) if winner.plan in known), None)
