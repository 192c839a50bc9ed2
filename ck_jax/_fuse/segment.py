"""Fuses one segment: anchors its products and norms, keeps those that pay, and runs the engine."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import jax
from jax.extend import source_info_util
from jax.extend.source_info_util import NameStack

from ck_jax._backend import Backend
from ck_jax._engine import fused
from ck_jax._engine.anchors import rows_p
from ck_jax._engine.epilogue_moments import giving_moments
from ck_jax._engine.partition import partition
from ck_jax._engine.parts import Call, Kernel
from ck_jax._fuse import conv_costs, costs, quantized, streams
from ck_jax._fuse.order import small_products_first
from ck_jax._fuse.precision import without_roundings
from ck_jax._programs.function import Function, Step, Value, dependents, renamed, scopes
from ck_jax._programs.trace import closed_trace
from ck_jax._recognize import logits, norms, pairs, products, projections
from ck_jax._recognize.found import Found
from ck_jax._recognize.repeats import without_repeats
from ck_jax._rules.autodiff import Arrays

ANCHORED = (*products.NAMES, "reduce_sum")


def may_fuse(steps: Sequence[Step]) -> bool:
    return any(step.name in ANCHORED for step in steps)


def run(segment: Function, backend: Backend, *args: jax.Array) -> Arrays:
    """Returns the results of `segment`."""
    if backend.inquiry is not None:
        return _run(segment, backend, *args)
    # Like segments share their profile's names too, so the numbers of their layers become stars.
    paths = [scopes(step.eqn) for step in segment.steps]
    columns = zip(*set(paths), strict=False)
    common = [names[0] for names in itertools.takewhile(lambda x: len(set(x)) == 1, columns)]
    starred = {p: tuple(re.sub(r"\d+", "*", name) for name in p[len(common) :]) for p in set(paths)}
    stacks = {p: _extended(source_info_util.new_name_stack(), starred[p]) for p in starred}
    steps = [_scoped(step, stacks[path]) for step, path in zip(segment.steps, paths, strict=True)]
    names = tuple(starred[path] for path in paths)
    with source_info_util.set_name_stack(_extended(source_info_util.current_name_stack(), common)):
        return fused.shared(_run, replace(segment, steps=steps), (backend,), args, names)


def _extended(stack: NameStack, names: Sequence[str]) -> NameStack:
    return reduce(NameStack.extend, names, stack)


def _scoped(step: Step, stack: NameStack) -> Step:
    source = step.eqn.source_info.replace(name_stack=stack)
    return replace(step, eqn=step.eqn.replace(source_info=source))


def _run(segment: Function, backend: Backend, *args: jax.Array) -> Arrays:
    apart = without_repeats(segment)
    apart = logits.padded(apart) if backend.is_for_gpu else apart
    segment, joins = projections.joined(apart)  # which pays only if they become kernels
    left: dict[Step, str] = {}  # the steps that stay as they are, and why
    while True:
        found = pairs.paired(norms.anchored(products.anchored(Found(segment), backend, left), left))
        parts, _ = partition(small_products_first(found.function))
        kernels = [step for step in parts.steps if isinstance(step, Kernel)]
        reasons = {k: costs.why_not(k, backend) for k in kernels if not k.products}
        summing = list(conv_costs.sources_of_moments(parts, reasons, backend))
        reasons |= dict.fromkeys(summing)
        reasons |= {k: costs.why_not(k, backend) for k in kernels if k not in reasons}
        refused = {
            step: reason
            for kernel in kernels
            if (reason := reasons[kernel]) and not _pays_backward(kernel, parts, reasons, backend)
            for step in found.origins(kernel.eqn)
        }
        if any(step in left or step in refused for step in joins):
            segment, joins, left = apart, [], {}
        elif refused.keys() <= left.keys():
            break
        else:
            left |= refused
    for step, reason in left.items():
        backend.leave(reason, step.eqn)
        quantized.note_if_quantized(step, reason, backend)
    if not kernels:
        return segment(*args)
    for kernel in summing:
        kernel.products[0].eqn = giving_moments(kernel.products[0].eqn)
    derived = dependents(parts, found.anchored_values)
    replays: dict[Step, partial[Arrays]] = {
        kernel: partial(_replay, kernel, derived, is_launched=not reasons[kernel])
        for kernel in kernels
    }
    function = streams.through_norms(closed_trace(partial(parts, replacing=replays), *args))
    parts = streams.through_convolutions(_without_marks(partition(function)[0]))
    return fused.run_parts(parts, backend, args)


def _pays_backward(
    kernel: Kernel, parts: Function, reasons: dict[Kernel, str | None], backend: Backend
) -> bool:
    """Whether an anchor is worth keeping for its gradients, although XLA will run its forward."""
    if costs.helps_a_backward(kernel, parts, reasons):
        return True
    is_stream = streams.image_of(kernel, parts) in parts.outputs
    return bool(kernel.windows) and conv_costs.has_a_faster_gradient(kernel, is_stream, backend)


def _without_marks(parts: Function) -> Function:
    """Drops the identities that anchors leave, so that a norm joins the group before it."""
    names: dict[Value, Value] = {}
    body = []
    for step in parts.steps:
        if isinstance(step, Call) and step.eqn.primitive is rows_p:
            names[step.outputs[0]] = names.get(step.inputs[0], step.inputs[0])
        else:
            body.append(step)
    outputs = [names.get(value, value) for value in parts.outputs]
    return replace(parts, steps=renamed(body, names), outputs=outputs)


def _replay(kernel: Kernel, derived: set[Value], *args: jax.Array, is_launched: bool) -> Arrays:
    """Binds the kernel's anchor and steps again. Where XLA will run them, they stay as written."""
    if is_launched:
        own = [value for value in kernel.region.function.inputs if value in derived]
        own = [v for p in kernel.products for v in p.outputs] or own
        function = without_roundings(kernel.region.function, own)
        kernel = kernel.computing(function if kernel.products else norms.keeping_sums(function))
    return kernel(*args)
