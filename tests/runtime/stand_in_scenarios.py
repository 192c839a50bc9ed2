"""Runs the GPU handlers against the stand-in drivers, and prints what happened as JSON.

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
from ck_jax._plan.launch import Buffer, Plan, TensorMap
from ck_jax._plan.sizes import dimension
from ck_jax._runtime import call, extension

X = integers(1024)


def address_in(capsule):
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return ctypes.c_void_p(get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None))


class StandIn:
    def __init__(self, platform, path, arch):
        self.target, self.arch = f"stand_in_{platform}", architecture(arch)
        self.driver = ctypes.CDLL(path)
        self.driver.stand_in_take_log.restype = ctypes.c_char_p
        stages = extension.library().stages_by_platform()[platform]
        order = ("instantiate", "initialize", "execute")
        self.driver.stand_in_wrap(*(address_in(stages[s]) if s in stages else None for s in order))
        handler = jax.ffi.pycapsule(self.driver.stand_in_handler)
        jax.ffi.register_ffi_target(self.target, {"instantiate": handler, "execute": handler})

    def run(self, *, devices=(0,), sites=1, failing="", arch=None, **changes):
        """The driver's log and the outcome, from the compilation to the executable's death."""
        launch = toy_launch(self.arch, **changes)
        attributes = call.attributes(Plan((launch,)), [b"code"], arch or self.arch)
        toy = toy_function(attributes, target=self.target)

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


def common_scenarios(stand_in, prefix, launcher, other):
    functions = (f"{prefix}ModuleLoadData", f"{prefix}ModuleGetFunction", launcher)
    return {
        "two sites, two devices": stand_in.run(sites=2, devices=(0, 1, 0)),
        "other architecture": stand_in.run(arch=architecture(other)),
        "long grid": stand_in.run(grid=(2**26, 1, 1)),
        **{name: stand_in.run(failing=name) for name in functions},
    }


def main(hip_path, cuda_path):
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.devices()
    hip, cuda = StandIn("ROCM", hip_path, "gfx942"), StandIn("CUDA", cuda_path, "sm_90")
    rows = dimension(0, 0, 1000) // 32 - 1
    tensor = TensorMap(Buffer(0, (), "float32"), 4, (32, rows), (128,), (32, 8), 128, 128)
    hopper = {"arguments": (tensor, *toy_launch(cuda.arch).arguments), "shared_bytes": 100_000}
    report = {
        "hip": common_scenarios(hip, "hip", "hipModuleLaunchKernel", "gfx90a"),
        "cuda": common_scenarios(cuda, "cu", "cuLaunchKernelEx", "sm_80"),
    }
    report["cuda"]["hopper"] = cuda.run(**hopper, cluster=2, overlaps=True)
    report["hip"]["hopper"] = hip.run(**hopper)
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
