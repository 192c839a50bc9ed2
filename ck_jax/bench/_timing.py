"""Times rival calls in turns: by the device's own clock on a GPU, by the wall clock elsewhere."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

Call: TypeAlias = Callable[[], Any]
Race: TypeAlias = Callable[[], Mapping[str, Call]]  # makes the inputs, and returns rival calls

# A turn begins with one more call, untimed, that pays for what its rival left in the caches.
_CALLS_PER_TURN = 3
_DEVICE_TURNS = 2
_WALL_TURNS = 7  # the host's clock is the noisier one


@dataclass(frozen=True)
class Timing:
    microseconds: float  # the median
    # Each kernel of the median call with its microseconds, if the device's clock timed it.
    kernels: tuple[tuple[str, float], ...] = ()


class _Event(NamedTuple):
    start: float  # microseconds
    end: float
    name: str
    module: str


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def measure(calls: Mapping[str, Call], *, wall: bool = False) -> dict[str, Timing]:
    """Times each call. They take turns, so that a drifting clock or load is fair to all."""
    _warm_up(calls)  # a first call may compile, which should not happen under the profiler
    return measure_each([lambda: calls], wall=wall)[0]


def measure_by_best_clock(calls: Mapping[str, Call]) -> tuple[dict[str, Timing], str | None]:
    """As `measure`, but by the wall clock where the device's is not to be had, with a note then."""
    try:
        return measure(calls), None
    except ProfilerError:
        note = "JAX's profiler cannot read this GPU's clock, so the times are wall times."
        return measure(calls, wall=True), note


def measure_each(races: Sequence[Race], *, wall: bool = False) -> list[dict[str, Timing]]:
    """Does `measure` for each race, in one profile. Only one race's inputs are alive at a time."""
    samples = _by_device(races) if on_gpu() and not wall else map(_by_wall, races)
    return [{name: _median(timings) for name, timings in race.items()} for race in samples]


def _warm_up(calls: Mapping[str, Call]) -> None:
    for call in calls.values():
        jax.block_until_ready(call())


def _median(timings: Sequence[Timing]) -> Timing:
    middle = statistics.median_low(timing.microseconds for timing in timings)
    return next(timing for timing in timings if timing.microseconds == middle)


def _schedule(calls: Mapping[str, Call], turns: int) -> list[tuple[str, bool]]:
    """Whose call comes next, and whether it counts."""
    order = itertools.product(range(turns), calls, range(1 + _CALLS_PER_TURN))
    return [(name, position > 0) for _, name, position in order]


def _by_wall(race: Race) -> dict[str, list[Timing]]:
    calls = race()
    _warm_up(calls)
    samples: dict[str, list[Timing]] = {name: [] for name in calls}
    for name, counts in _schedule(calls, _WALL_TURNS):
        start = time.perf_counter()
        jax.block_until_ready(calls[name]())
        if counts:
            samples[name].append(Timing(1e6 * (time.perf_counter() - start)))
    return samples


@jax.jit
def _separator(count: jax.Array) -> jax.Array:
    """A tiny kernel that shows in the profile where one call ends and the next begins."""
    return count + 1


def _run_separated(race: Race, count: jax.Array) -> list[tuple[str, bool]]:
    """Runs a race with a separator before each step, and returns the steps."""
    _separator(count).block_until_ready()
    calls = race()
    _warm_up(calls)
    schedule = _schedule(calls, _DEVICE_TURNS)
    for name, _ in schedule:
        _separator(count).block_until_ready()
        jax.block_until_ready(calls[name]())
    return [("setting up", False), *schedule]


def _by_device(races: Sequence[Race]) -> Iterator[dict[str, list[Timing]]]:
    count = jax.device_put(np.int32(0))
    _separator(count).block_until_ready()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            schedules = [_run_separated(race, count) for race in races]
        events = _device_events(Path(folder))

    groups: list[list[_Event]] = []
    for event in events:
        if event.module.endswith("_separator"):
            groups.append([])
        elif groups:
            groups[-1].append(event)
    if len(groups) != (steps := sum(map(len, schedules))):
        # Another profiler or a debugger holds the device's one subscription.
        raise ProfilerError(f"JAX's profiler recorded {len(groups)} of {steps} calls.")
    remaining = iter(groups)
    for schedule in schedules:
        samples: dict[str, list[Timing]] = {}
        for name, counts in schedule:
            group = next(remaining)
            if counts:
                kernels = tuple((event.name, event.end - event.start) for event in group)
                samples.setdefault(name, []).append(Timing(_busy(group), kernels))
        yield samples


class ProfilerError(RuntimeError):
    """The device's clock cannot be read."""


def _device_events(folder: Path) -> list[_Event]:
    profile = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    return sorted(
        _Event(
            event.start_ns / 1e3,
            event.end_ns / 1e3,
            event.name,
            str(dict(event.stats).get("hlo_module")),
        )
        for plane in profile.planes
        if plane.name.startswith("/device:")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    )


def _busy(events: Sequence[_Event]) -> float:
    """The time in which any of the sorted `events` ran: a kernel may start before the last ends."""
    total, reached = 0.0, 0.0
    for event in events:
        total += max(event.end - max(event.start, reached), 0.0)
        reached = max(reached, event.end)
    return total
