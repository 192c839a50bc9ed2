"""Shows that lowering for the architecture in argv[1] takes its code from the native library."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import ck_jax as ck
from ck_jax._runtime import extension

library = Path(extension.library().__file__).read_bytes()
matrix = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
image = jax.ShapeDtypeStruct((8, 32, 32, 64), jnp.bfloat16)
CALLS = {
    "rms_norm": (lambda x: ck.rms_norm(x), matrix),
    "gemm": (lambda x: ck.gemm(x, x), matrix),
    "image_to_column": (lambda x: ck.image_to_column(x, (3, 3)), image),
}

for name, (function, operand) in CALLS.items():
    with ck.backend("kernel"):
        kernels = ck.explain(function, operand, arch=sys.argv[1]).kernels
    assert kernels, f"{name} launches nothing"
    for kernel in kernels:
        assert kernel.code.startswith(b"\x7fELF") and sys.argv[1].encode() in kernel.code
        assert kernel.code in library, f"{kernel.name} is not in the library"
        print(f"{name}: {kernel.name}, {len(kernel.code)} bytes of {sys.argv[1]} code, built in")
