"""A small kernel, `y = scale * x + offset`, and a way to run a plan with no primitive."""

import dataclasses

import jax
import numpy as np

from ck_jax._plan.architectures import architecture
from ck_jax._plan.launch import Buffer, Plan, Pointer, instantiate
from ck_jax._plan.sizes import ceil_div, dimension
from ck_jax._runtime import call
from ck_jax._runtime.compile import code_object

TARGET = "ck_jax_toy"
BLOCK = 64
EMULATED = architecture("gfx942", emulated=True)

_GPU_BODY = """
CK_DEVICE void operator()() const {
  const i64 i = i64{block_index()} * block + thread_index();
  await_previous_kernel();
  if (i < count) store(y + i, static_cast<f32>(scale) * load(x + i) + offset);
}"""

_CPU_BODY = """
CK_DEVICE void operator()(i64 task) const {
  for (i64 i = task * block; i < min(count, (task + 1) * block); ++i) {
    y[i] = static_cast<f32>(scale) * x[i] + offset;
  }
}"""


def this_architecture():
    """The GPU's architecture if the suite runs on one, and otherwise an emulated one."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        return EMULATED
    name = device.compute_capability
    return architecture(name if name.startswith("gfx") else "sm_" + name.replace(".", ""))


def toy_launch(arch, *, offset=1, scale=2.0, source=0, result=1, **changes):
    """Each `offset` is another code object. The length is read from the buffer at the launch."""
    count = dimension(source, 0, 1000)
    launch = instantiate(
        "toy",
        "cpu/kernel.h" if arch.vendor == "cpu" else "arch/device.h",
        "run_toy",
        arguments={
            "x": Pointer(Buffer(source, (count,), "float32")),
            "y": Pointer(Buffer(result, (count,), "float32"), writable=True),
            "count": count,
            "scale": scale,
        },
        constants={"offset": offset, "block": BLOCK},
        members=_CPU_BODY if arch.vendor == "cpu" else _GPU_BODY,
        grid=[ceil_div(count, BLOCK)],
        block=BLOCK,
    )
    entry = (
        "namespace ck {\ntemplate <class... Task>\n"
        "CK_DEVICE void run_toy(const Problem& problem, Task... task) { problem(task...); }\n}\n"
    )
    text = launch.source.replace("CK_KERNEL(", entry + "CK_KERNEL(")
    return dataclasses.replace(launch, **{"source": text, **changes})


def attributes_of(arch, *launches):
    return call.attributes(Plan(launches), [code_object(one, arch) for one in launches], arch)


def toy_function(attributes, *, target=TARGET, results=1):
    """A function of `x` that makes the custom call, and returns its first result."""
    call.register(TARGET)

    def function(x):
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype)] * results
        return jax.ffi.ffi_call(target, types)(x, **attributes)[0]

    return function


def integers(count, seed=0):
    """Floats that the kernel maps exactly."""
    return np.random.default_rng(seed).integers(-1000, 1000, count).astype(np.float32)
