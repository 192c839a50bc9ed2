"""The winners of `python -m ck_jax tune`: their file, and how lowering obeys it.

A call is known by its buffers, its chip and the plan that it would get untuned. So an entry stops
applying, rather than misleading, when a new release plans that call differently.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._runtime import cache

VERSION = 1


class TuningFileError(ValueError):
    """The file of winners cannot be used."""


@dataclass(frozen=True)
class Winner:
    call: str  # for the reader of the file
    plan: str  # the fingerprint of the fastest kernel
    microseconds: float
    xla_microseconds: float


def path() -> Path:
    return cache.folder() / "tuning.json"


def fingerprint(*parts: object) -> str:
    """Of plain data, such as plans, whose text is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def key(untuned: Plan, buffers: Sequence[Buffer], arch: Architecture) -> str:
    return fingerprint(untuned, tuple(buffers), arch)


def read(file: Path) -> dict[str, Winner]:
    """The winners by their keys; none if there is no such file."""
    try:
        content = json.loads(file.read_bytes())
        version = content["version"]
        if version <= VERSION:
            return {
                name: Winner(
                    str(entry["call"]),
                    str(entry["plan"]),
                    float(entry["microseconds"]),
                    float(entry["xla_microseconds"]),
                )
                for name, entry in content["winners"].items()
            }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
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
    descriptor, draft = tempfile.mkstemp(dir=file.parent)
    try:
        with open(descriptor, "w") as stream:
            json.dump({"version": VERSION, "winners": merged}, stream, indent=1)
        os.replace(draft, file)
    finally:
        Path(draft).unlink(missing_ok=True)


@functools.lru_cache(maxsize=1)
def _read_once(file: Path, *identity: int) -> dict[str, Winner]:
    try:
        return read(file)
    except TuningFileError as error:
        warnings.warn(f"ck_jax is ignoring its tuning: {error}", RuntimeWarning, stacklevel=1)
        return {}


def _winners() -> dict[str, Winner]:
    with contextlib.suppress(OSError):
        status = path().stat()
        return _read_once(path(), status.st_ino, status.st_mtime_ns, status.st_size)
    return {}


def obeyed(plans: Iterator[Plan], buffers: Sequence[Buffer], arch: Architecture) -> Iterator[Plan]:
    """`plans`, led by the winner if this call was tuned, and marked if XLA beat that."""
    winners = _winners()
    if not winners or (untuned := next(plans, None)) is None:
        return plans
    plans = itertools.chain([untuned], plans)
    if (winner := winners.get(key(untuned, buffers, arch))) is None:
        return plans
    verdict = None
    if winner.xla_microseconds < winner.microseconds:
        verdict = (
            f"tuning timed XLA at {winner.xla_microseconds:g} us and the best kernel at "
            f"{winner.microseconds:g} us ({path()})"
        )
    candidates = list(plans)
    best = [
        replace(p, slower_than_xla=verdict) for p in candidates if fingerprint(p) == winner.plan
    ]
    return itertools.chain(best, candidates)
