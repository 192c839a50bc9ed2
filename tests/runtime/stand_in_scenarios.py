"""Runs the CUDA handlers against the stand-in driver, and prints what happened as JSON.

It is a program of its own, since a process cannot unload a driver again.
"""

import ctypes
import gc
import json
import sys

import jax
import numpy as np
from toy_kernel import integers, toy_function, toy_launch

from ck_jax._plan.architectures import architecture
from ck_jax._plan.launch import Buffer, Im2colMap, Plan, TensorMap
from ck_jax._plan.sizes import dimension
from ck_jax._runtime import call, extension

X = integers(1024)
ARCH, TARGET = architecture("sm_90"), "stand_in_cuda"


def address_in(capsule):
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return ctypes.c_void_p(get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None))


class StandIn:
    def __init__(self, path):
        self.driver = ctypes.CDLL(path)
        self.driver.stand_in_take_log.restype = ctypes.c_char_p
        stages = extension.library().stages_by_platform()["CUDA"]
        self.driver.stand_in_wrap(address_in(stages["instantiate"]), address_in(stages["execute"]))
        handler = jax.ffi.pycapsule(self.driver.stand_in_handler)
        jax.ffi.register_ffi_target(TARGET, {"instantiate": handler, "execute": handler})

    def run(self, *, devices=(0,), sites=1, failing="", arch=ARCH, **changes):
        """The driver's log and the outcome, from the compilation to the executable's death."""
        launch = toy_launch(ARCH, **changes)
        attributes = call.attributes(Plan((launch,)), [b"code"], arch)
        toy = toy_function(attributes, target=TARGET)

        def chain(x):
            for _ in range(sites):
                x = toy(x)
            return x

        expected = 2**sites * (X + 1) - 1
        try:
            self.driver.stand_in_configure(0, failing.encode())
            compiled = jax.jit(chain).lower(X).compile()
            outcome = "right"
            for device in devices:
                self.driver.stand_in_configure(device, failing.encode())
                if not np.array_equal(compiled(X), expected):
                    outcome = "wrong"
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            outcome = str(error)
        compiled = None
        jax.clear_caches()
        gc.collect()
        return {"outcome": outcome, "log": self.driver.stand_in_take_log().decode().splitlines()}


def main(path):
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.devices()
    cuda = StandIn(path)
    rows = dimension(0, 0, 1000) // 32 - 1
    tensor = TensorMap(Buffer(0, (), "float32"), 4, (32, rows), (128,), (32, 8), 128, 128)
    arguments = (tensor, *toy_launch(ARCH).arguments)
    image = (tensor.buffer, 4, (8, 2, 2, rows), (32, 64, 128), (8, 16), 32)
    windows = Im2colMap(*image, lower_corner=(-1, -2), upper_corner=(0, -3), window_strides=(2, 3))
    functions = "cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernelEx"
    report = {
        "two sites, two devices": cuda.run(sites=2, devices=(0, 1, 0)),
        "other architecture": cuda.run(arch=architecture("sm_80")),
        "long grid": cuda.run(grid=(2**26, 1, 1)),
        "failures": {name: cuda.run(failing=name)["outcome"] for name in functions},
        "hopper": cuda.run(arguments=arguments, shared_bytes=100_000, cluster=2, overlaps=True),
        "im2col": cuda.run(arguments=(windows, *arguments)),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
