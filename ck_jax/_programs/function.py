"""A JAX function as a list of steps that can be cut up and run again."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params

from ck_jax import _source
from ck_jax._programs.dtypes import FOUR_BIT_TYPES, name_of
from ck_jax._programs.space import rough_size

# Calls whose derivative is not their bodies'.
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})


# A model has tens of thousands of values and steps, which every pass reads. So they have slots.
@dataclass(eq=False, slots=True)
class Value:
    aval: Any
    constant: Any = None  # a literal, or an array that a nested call closes over
    shape: tuple[Any, ...] = field(init=False, repr=False)
    dtype: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.shape = getattr(self.aval, "shape", ())
        self.dtype = name_of(getattr(self.aval, "dtype", "token"))


@dataclass(eq=False, slots=True)
class Step:
    NAME: ClassVar[str | None] = None  # for a subclass that must not pass for its primitive

    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    body: "list[Step] | None" = None  # of a custom call: steps that give the same outputs
    name: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.name = self.NAME or self.eqn.primitive.name

    @property
    def is_custom_call(self) -> bool:
        return self.name in CUSTOM_CALLS

    def __call__(self, *args: Any) -> Sequence[Any]:
        with self.source():
            return self.bind(*args)

    def bind(self, *args: Any) -> Sequence[Any]:
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            results = primitive.bind(*args, **primitive.get_bind_params(self.eqn.params))
        return results if primitive.multiple_results else [results]

    def source(self) -> AbstractContextManager[Any]:
        """Returns a context in which new equations have this step's line and named scopes."""
        names, traceback = source_info_util.current_name_stack(), self.eqn.source_info.traceback
        if own := _scopes(self.eqn):
            names = source_info_util.NameStack(names.stack + own)
        traceback = traceback if _source.line_of(traceback) else None
        return source_info_util.user_context(traceback, name_stack=names)


@dataclass(frozen=True, eq=False)
class Function:
    """A function of flat arrays that closes over no tracer."""

    inputs: Sequence[Value]
    steps: Sequence[Step]
    outputs: Sequence[Value]

    def __call__(self, *args: Any, replacing: Mapping[Step, Callable[..., Any]] = {}) -> list[Any]:
        env = dict(zip(self.inputs, args, strict=True))

        def read(value: Value) -> Any:
            return env[value] if value.constant is None else value.constant

        for step in self.steps:
            results = replacing.get(step, step)(*map(read, step.inputs))
            env.update(zip(step.outputs, results, strict=True))
        return [read(value) for value in self.outputs]

    def arrays(self, *args: Any, **replacing: Any) -> list[jax.Array]:
        """Calls the function, and makes arrays of any results that are literals."""
        return list(map(jax.numpy.asarray, self(*args, **replacing)))


def size_in_bits(value: Value) -> int:
    """Returns the memory that `value` takes, if each symbolic size is a typical one."""
    is_packed = value.dtype in FOUR_BIT_TYPES
    return rough_size(value.shape) * (4 if is_packed else 8 * value.aval.dtype.itemsize)


def makers_of(steps: Iterable[Step]) -> dict[Value, Step]:
    """Returns the values that `steps` make, each with its step."""
    return {value: step for step in steps for value in step.outputs}


def free_values(steps: Sequence[Step], outputs: Iterable[Value]) -> list[Value]:
    """Returns what `steps` and `outputs` need that is no constant, and that no step makes."""
    made = makers_of(steps)
    read = dict.fromkeys([*(value for step in steps for value in step.inputs), *outputs])
    return [value for value in read if value not in made and value.constant is None]


def needed(steps: Sequence[Step], outputs: Iterable[Value]) -> list[Step]:
    """The steps that have effects, or that `outputs` depend on."""
    live, kept = set(outputs), []
    for step in reversed(steps):
        if step.eqn.effects or not live.isdisjoint(step.outputs):
            live.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def ancestors(steps: Iterable[Step], outputs: Iterable[Value]) -> list[Step]:
    """The steps that `outputs` depend on. Unlike `needed`, it keeps none for its effects alone."""
    live, kept = set(outputs), []
    for step in reversed([*steps]):
        if not live.isdisjoint(step.outputs):
            live.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def dependents(
    function: Function, sources: Iterable[Value], through: Callable[[Step], bool] | None = None
) -> set[Value]:
    """The `sources`, and every value of `function` that is computed from one of them.

    With `through`, only the steps that it accepts are followed.
    """
    found = set(sources)
    for step in function.steps:
        if not found.isdisjoint(step.inputs) and (through is None or through(step)):
            found.update(step.outputs)
    return found


def renamed(steps: Iterable[Step], names: Mapping[Value, Value]) -> list[Step]:
    """Returns the steps with other values in place of those in `names`."""

    def rename(step: Step) -> Step:
        inputs, outputs = ([names.get(v, v) for v in some] for some in (step.inputs, step.outputs))
        body = step.body and renamed(step.body, names)
        return replace(step, inputs=inputs, outputs=outputs, body=body)

    return list(map(rename, steps))


def copies(like: JaxprEqn, inputs: Iterable[Value], outputs: Iterable[Value]) -> list[Step]:
    """Returns steps that pass each input on as its output, at the source line of `like`."""
    copy = like.replace(primitive=jax.lax.copy_p, params={})
    return [Step(copy, [x], [y]) for x, y in zip(inputs, outputs, strict=True)]


def expanded(steps: Iterable[Step]) -> list[Step]:
    """The steps with custom calls replaced by their bodies: the same values, other derivatives."""
    return [inner for step in steps for inner in (step.body if step.body is not None else [step])]


def scopes(eqn: JaxprEqn) -> tuple[str, ...]:
    """Returns the named scopes around `eqn`, without those of transformations."""
    return tuple(scope.name for scope in _scopes(eqn))


def _scopes(eqn: JaxprEqn) -> tuple[Any, ...]:
    stack = eqn.source_info.name_stack.stack
    return stack and tuple(x for x in stack if type(x).__name__ == "Scope")


def nested_equations(jaxprs: Iterable[Any]) -> Iterator[JaxprEqn]:
    """Yields the equations of `jaxprs` at any depth. A body that is used again comes only once."""
    bodies, seen = list(jaxprs), set()
    for body in bodies:
        if body not in seen:
            seen.add(body)
            for eqn in body.eqns:
                yield eqn
                bodies += jaxprs_in_params(eqn.params)


def is_placed(eqn: JaxprEqn) -> bool:
    """Returns whether the equation says where it runs, or a call where its arrays lie."""
    params = eqn.params
    shardings = *params.get("in_shardings", ()), *params.get("out_shardings", ())
    layouts = *params.get("in_layouts", ()), *params.get("out_layouts", ())
    has_place = any(isinstance(x, jax.sharding.Sharding) for x in shardings) or any(layouts)
    is_offloaded = getattr(eqn.ctx, "compute_type", None)  # newer JAX has a primitive for that
    return bool(has_place or is_offloaded or eqn.ctx.xla_metadata)
