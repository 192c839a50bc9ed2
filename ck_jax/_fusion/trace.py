"""A JAX function as a list of steps that can be cut up and run again."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import DebugInfo, JaxprEqn, Literal, jaxprs_in_params
from jax.extend.linear_util import wrap_init

from ck_jax import _source
from ck_jax._fusion.dtypes import FOUR_BIT_TYPES, name_of
from ck_jax._fusion.space import rough_size
from ck_jax._internals import eager_constant_folding, trace_to_jaxpr_dynamic

# Calls that mean no more than their bodies, and calls whose derivative is not their bodies'.
_PLAIN_CALLS = frozenset({"jit", "closed_call", "remat2"})
_CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})

# JAX's errors quote this name. A leak, as by Linen's `self.param`, shows only at a later use.
_NAME = "ck_jax's epilogue, prologue or other fused function"
_DEBUG_INFO = DebugInfo("ck_jax", _NAME, None, None)

_tracing = jax.make_user_context(False)


def is_tracing() -> bool:
    """Whether the caller is part of a function that is being traced in order to fuse it."""
    return _tracing.value


@dataclass(eq=False)
class Value:
    aval: Any
    constant: Any = None  # a literal, or an array that a nested call closes over

    @cached_property
    def shape(self) -> tuple[Any, ...]:
        return getattr(self.aval, "shape", ())

    @cached_property
    def dtype(self) -> str:
        return name_of(getattr(self.aval, "dtype", "token"))


@dataclass(eq=False)
class Step:
    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    body: "list[Step] | None" = None  # of a custom call: steps that give the same outputs

    @cached_property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def is_custom_call(self) -> bool:
        return self.name in _CUSTOM_CALLS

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
        for name in scopes(self.eqn):
            names = names.extend(name)
        traceback = traceback if _source.line_of(traceback) else None
        return source_info_util.user_context(traceback, name_stack=names)


def scopes(eqn: JaxprEqn) -> tuple[str, ...]:
    """Returns the named scopes around `eqn`, without those of transformations."""
    return tuple(x.name for x in eqn.source_info.name_stack.stack if type(x).__name__ == "Scope")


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


@dataclass(frozen=True)
class Traced:
    function: Function  # of the arguments, then the captured arrays
    captured: list[Any]
    tree: Any  # of the results

    def __call__(self, *args: Any) -> list[Any]:
        """Returns the flat results."""
        return self.function(*args, *self.captured)


def size_in_bits(value: Value) -> int:
    """Returns the memory that `value` takes, if each symbolic size is a typical one."""
    is_packed = value.dtype in FOUR_BIT_TYPES
    return rough_size(value.shape) * (4 if is_packed else 8 * value.aval.dtype.itemsize)


def type_of(x: Any) -> jax.ShapeDtypeStruct:
    """What tracing needs to know of an array or abstract value, its sharding included."""
    aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        weak_type=aval.weak_type,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        manual_axis_type=aval.manual_axis_type,
    )


def trace(fn: Callable[..., Any], *args: Any) -> Traced:
    """Traces `fn` on flat arrays or their types, inlining nested jits and dropping dead steps."""

    # A fresh function, or JAX would reuse an old trace although what `fn` captures has changed.
    def fused(*xs: jax.Array) -> Any:
        return fn(*xs)

    fused.__name__ = fused.__qualname__ = _NAME
    types = [
        x if isinstance(x, jax.ShapeDtypeStruct | jax.core.ShapedArray) else jax.typeof(x)
        for x in args
    ]
    with _staging(), _explaining_mutation():
        closed, shapes = jax.make_jaxpr(fused, return_shape=True)(*types)
    return Traced(inlined(closed.jaxpr), list(closed.consts), jax.tree.structure(shapes))


def flat_trace(fn: Callable[..., Any], *args: Any) -> Traced:
    """As `trace`, for the engine's own functions, whose results come as a flat list.

    A model takes hundreds of these, most of a step or two. `jax.make_jaxpr` would make and check a
    `jit` for each, which takes several times as long as such a trace.
    """
    avals = [x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in args]
    flat = wrap_init(lambda *xs: jax.tree.leaves(fn(*xs)), debug_info=_DEBUG_INFO)
    with _staging():
        jaxpr, results, captured = trace_to_jaxpr_dynamic(flat, avals)
    # From JAX 0.11 on, what was captured comes first among the jaxpr's own arguments.
    function, leading = inlined(jaxpr), len(jaxpr.invars) - len(avals)
    function = replace(function, inputs=[*function.inputs[leading:], *function.inputs[:leading]])
    return Traced(function, list(captured), jax.tree.structure([0] * len(results)))


@contextmanager
def _staging() -> Iterator[None]:
    # Under `jax.ensure_compile_time_eval`, an anchor on captured arrays would run at once.
    with _tracing(True), eager_constant_folding(False):
        yield


def _is_plain_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _PLAIN_CALLS


def inlined(jaxpr: Any, inlines: Callable[[JaxprEqn], bool] = _is_plain_call) -> Function:
    """Returns the live steps of `jaxpr`, as a function of its arguments and then its constants."""
    arguments = [Value(var.aval) for var in jaxpr.invars]
    captured = [Value(var.aval) for var in jaxpr.constvars]
    steps: list[Step] = []
    outputs = _inline(jaxpr, captured, arguments, steps, inlines)
    return Function([*arguments, *captured], needed(steps, outputs), outputs)


def closed_trace(fn: Callable[..., Any], *args: Any) -> Function:
    """As `flat_trace`, for a function that captures only constants, as a derivative rule does."""
    traced = flat_trace(fn, *args)
    function = traced.function
    for value, array in zip(function.inputs[len(args) :], traced.captured, strict=True):
        value.constant = array
    return Function(function.inputs[: len(args)], function.steps, function.outputs)


def splice(
    fn: Callable[..., Sequence[Any]], inputs: Sequence[Value], outputs: Sequence[Value] = ()
) -> tuple[list[Step], list[Value]]:
    """Returns the steps that compute `fn` of `inputs`, and their results: `outputs`, if given."""
    function = closed_trace(fn, *(value.aval for value in inputs))
    steps, names = list(function.steps), dict(zip(function.inputs, inputs, strict=True))
    for own, given in zip(function.outputs, outputs, strict=False):
        if own in names or own.constant is not None:
            (copy,) = flat_trace(jax.lax.copy_p.bind, own.aval).function.steps
            steps.append(Step(copy.eqn, [own], [given]))
        else:
            names[own] = given
    results = list(outputs) or [names.get(value, value) for value in function.outputs]
    return renamed(steps, names), results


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


def makers_of(steps: Iterable[Step]) -> dict[Value, Step]:
    """Returns the values that `steps` make, each with its step."""
    return {value: step for step in steps for value in step.outputs}


def free_values(steps: Sequence[Step], outputs: Iterable[Value]) -> list[Value]:
    """Returns what `steps` and `outputs` need that is no constant, and that no step makes."""
    made = makers_of(steps)
    read = dict.fromkeys([*(value for step in steps for value in step.inputs), *outputs])
    return [value for value in read if value not in made and value.constant is None]


@contextmanager
def _explaining_mutation() -> Iterator[None]:
    """Flax NNX refuses to change state under a trace, in words that do not say whose it is."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "TraceContextError":  # by name, since Flax is optional
            raise
        raise TypeError(
            "An epilogue, prologue or other fused function must be pure, but this one changes a "
            "Flax variable, as nnx.Dropout does when it draws a key. Change state outside the "
            "function. For dropout, draw `key = rngs.dropout()` first, and pass "
            "`epilogue=lambda y: dropout(y, rngs=key)`."
        ) from error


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


def dependents(function: Function, sources: Iterable[Value]) -> set[Value]:
    """The `sources`, and every value of `function` that is computed from one of them."""
    found = set(sources)
    for step in function.steps:
        if not found.isdisjoint(step.inputs):
            found.update(step.outputs)
    return found


def _inline(
    jaxpr: Any,
    constants: Sequence[Value],
    arguments: Sequence[Value],
    steps: list[Step],
    inlines: Callable[[JaxprEqn], bool],
    caller: JaxprEqn | None = None,
) -> list[Value]:
    env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, Literal) else env[atom]

    for own in jaxpr.eqns:
        eqn, inputs = _called_from(caller, own), [read(atom) for atom in own.invars]
        if inlines(eqn):
            outputs = _inline_callee(eqn, inputs, steps, inlines)
        else:
            outputs = [Value(var.aval) for var in eqn.outvars]
            takes_arrays = all(isinstance(v.aval, jax.core.ShapedArray) for v in inputs)  # no refs
            has_body = eqn.primitive.name in _CUSTOM_CALLS and takes_arrays
            body = _body(eqn, inputs, outputs) if has_body else None
            steps.append(Step(eqn, inputs, outputs, body))
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _called_from(caller: JaxprEqn | None, eqn: JaxprEqn) -> JaxprEqn:
    """Adds the caller's line and scopes, since an equation's own end at its function."""
    if caller is None:
        return eqn
    inner, outer = eqn.source_info, caller.source_info
    traceback = inner.traceback if _source.line_of(inner.traceback) else outer.traceback
    names = outer.name_stack + inner.name_stack
    return eqn.replace(source_info=inner.replace(traceback=traceback, name_stack=names))


def _inline_callee(
    eqn: JaxprEqn,
    inputs: Sequence[Value],
    steps: list[Step],
    inlines: Callable[[JaxprEqn], bool] = _is_plain_call,
) -> list[Value]:
    callee = eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]
    constants = [Value(jax.typeof(x), x) for x in getattr(callee, "consts", ())]
    return _inline(getattr(callee, "jaxpr", callee), constants, inputs, steps, inlines, eqn)


def _body(eqn: JaxprEqn, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Step]:
    steps: list[Step] = []
    results = _inline_callee(eqn, inputs, steps)
    return expanded(needed([*steps, *copies(eqn, results, outputs)], outputs))


def expanded(steps: Iterable[Step]) -> list[Step]:
    """The steps with custom calls replaced by their bodies: the same values, other derivatives."""
    return [inner for step in steps for inner in (step.body if step.body is not None else [step])]
