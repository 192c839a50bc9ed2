"""Runs a small traced program with no compile, which would be most of a test's time.

It is lowered for a platform that has no kernels, where under `auto` each kernel primitive becomes
its plain JAX reference; and StableHLO's own interpreter evaluates that.
"""

from unittest import mock

import jax
import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

stablehlo.register_stablehlo_passes()


def interpreted(traced, *args):
    """The results of `traced`, which must come from a `jit` with `keep_unused=True`."""
    # A scan's stacks would come from `AllocateBuffer`, on which the interpreter aborts.
    with mock.patch.object(jax.lax, "empty", jax.numpy.zeros):
        lowered = traced.lower(lowering_platforms=("tpu",))
    module = lowered.compiler_ir("stablehlo")
    with module.context, ir.Location.unknown():
        passes = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
        passmanager.PassManager.parse(passes).run(module.operation)
        results = stablehlo.eval_module(module, [ir.DenseElementsAttr.get(x) for x in args])
        arrays = [np.array(ir.DenseElementsAttr(y)) for y in results]
    return jax.tree.unflatten(lowered.out_tree, arrays)
