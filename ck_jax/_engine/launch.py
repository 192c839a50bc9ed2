"""Turns each kernel of a partitioned function into an operation, and binds it."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax

from ck_jax._backend import Backend
from ck_jax._engine import placement, plain
from ck_jax._engine.operations.conv import Convolution
from ck_jax._engine.operations.gemm import Gemm
from ck_jax._engine.operations.product_sum import ProductSum
from ck_jax._engine.operations.rows import Elementwise, Norm
from ck_jax._engine.parts import Kernel
from ck_jax._programs.function import Function
from ck_jax._programs.program import Result
from ck_jax._programs.trace import flat_trace
from ck_jax._rules.autodiff import Arrays
from ck_jax._rules.primitives import bind, is_call
from ck_jax._rules.sharding import conform


def launch(function: Function, backend: Backend, args: Arrays) -> list[jax.Array]:
    """Runs a partitioned function. The results have no derivative."""
    kernels = [step for step in function.steps if isinstance(step, Kernel)]
    return function.arrays(
        *args, replacing={k: partial(launch_kernel, k, backend) for k in kernels}
    )


def launch_kernel(kernel: Kernel, backend: Backend, *args: jax.Array) -> Arrays:
    run = (_rows, _product, _sum_of_products)[len(kernel.products)]
    with kernel.source():
        results = run(kernel, backend, list(map(jax.numpy.asarray, args)))
    return [conform(y, value.aval) for y, value in zip(results, kernel.outputs, strict=True)]


def calls_of(kernel: Kernel, backend: Backend) -> list[tuple[Any, tuple[Any, ...]]]:
    """Returns each operation that the kernel's forward binds, with the types of its operands."""
    traced = flat_trace(partial(launch_kernel, kernel, backend), *(v.aval for v in kernel.inputs))
    calls = [step for step in traced.function.steps if is_call(step.eqn)]
    return [(call.eqn.params["operation"], tuple(v.aval for v in call.inputs)) for call in calls]


def _rows(kernel: Kernel, backend: Backend, leaves: Arrays) -> Arrays:
    flat, space = kernel.flat(), kernel.region.space
    operands = flat.operands(leaves)
    kind = Norm if space.row else Elementwise
    row = tuple((axis, space.shape[axis]) for axis in space.row)
    operation = kind(flat.program, row, tuple(space.merged_axes.items()))
    results = bind(operation, *operands, backend=backend)
    return flat.outputs(operation.without_copies(results, operands) if space.row else results)


def _product(kernel: Kernel, backend: Backend, args: Arrays) -> Arrays:
    params, count = kernel.products[0].eqn.params, kernel.factor_count
    flat = kernel.flat()
    program, operands = flat.program, flat.operands(args[count:])
    fits = kernel.overwrites and operands[0].dtype == program.results[0].dtype
    kind = Gemm
    if params["spec"].windows:  # whose kernels convert nothing as they load it
        kind = Convolution
        args = [*(x.astype(params["spec"].multiply) for x in args[:2]), *args[2:]]
    spec, factors = plain.with_whole_halves(params["spec"], args[:count])
    operation = kind(replace(spec, epilogue=program, in_place=(0, 0) if fits else None))
    return flat.outputs(placement.run(operation, [*factors, *operands], params["aval"], backend))


def _sum_of_products(kernel: Kernel, backend: Backend, factors: Arrays) -> Arrays:
    spec, (total,) = kernel.products[0].eqn.params["spec"], kernel.outputs
    rounding = replace(spec.epilogue, results=(Result(0, total.dtype),))
    operation = ProductSum(Gemm(replace(spec, epilogue=rounding)))
    return placement.run(operation, factors, total.aval, backend)
