"""What a run found, and its JSON file."""

import dataclasses
import datetime
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import jax

from benchmarks.case import Target

OURS, PLAIN, COPY, TORCH = "ck_jax", "XLA", "copy", "torch.compile"
_MARGIN = 0.02  # a figure this close to its target meets it


@dataclass(frozen=True)
class Result:
    name: str
    target: Target
    microseconds: dict[str, float] = field(default_factory=dict)
    of_copy: float | None = None
    kernels: tuple[tuple[str, float], ...] = ()  # our launches, and their microseconds
    temporary_bytes: dict[str, int] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)  # if the suite reports memory
    custom_calls: int | None = None  # 0: `auto` left all of it to XLA
    error: str | None = None

    @property
    def speedup(self) -> float | None:
        times = self.microseconds
        return times[PLAIN] / times[OURS] if PLAIN in times else None

    @property
    def met(self) -> bool:
        if self.error:
            return False
        if self.target.kind == "seconds":
            return self.microseconds[OURS] / 1e6 <= self.target.value * (1 + _MARGIN)
        figure = self.of_copy if self.target.kind == "copy" else self.speedup
        return figure is not None and figure >= self.target.value * (1 - _MARGIN)


@dataclass
class Table:
    title: str
    machine: str
    results: list[Result] = field(default_factory=list)


def describe_machine() -> str:
    device = jax.devices()[0]
    name = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    flags = [f"XLA_FLAGS={value}" for value in [os.environ.get("XLA_FLAGS")] if value]
    today = datetime.datetime.now(datetime.UTC).date()
    return ", ".join([name, f"jax {jax.__version__}", *flags, str(today)])


def save(tables: dict[str, Table], path: Path) -> None:
    """Replaces the file in one step, so that a killed run leaves its finished cases readable."""
    draft = path.with_name(path.name + ".partial")
    content = {name: dataclasses.asdict(table) for name, table in tables.items()}
    draft.write_text(json.dumps(content, indent=1) + "\n")
    draft.replace(path)


def load(path: Path) -> dict[str, Table]:
    return {
        name: Table(
            table["title"],
            table["machine"],
            [Result(**row | {"target": Target(**row["target"])}) for row in table["results"]],
        )
        for name, table in json.loads(path.read_text()).items()
    }
