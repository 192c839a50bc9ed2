"""Chooses the compiler for an architecture."""

from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._runtime.compilers.base import Compiler
from ck_jax._runtime.compilers.commands import clangs, host_compiler
from ck_jax._runtime.compilers.rtc import hiprtc, nvrtc


def compiler_for(arch: Architecture) -> Compiler:
    """Raises `UnsupportedError`, with the remedy, if no compiler here knows `arch`."""
    if arch.emulated or arch.vendor == "cpu":
        return host_compiler()
    return _for_nvidia(arch) if arch.vendor == "nvidia" else _for_amd(arch)


def _for_nvidia(arch: Architecture) -> Compiler:
    rtc = nvrtc()
    if not rtc.knows(arch):
        raise UnsupportedError(
            f"The NVRTC at {rtc.path} does not know {arch.name}. Install a newer one."
        )
    return rtc


def _for_amd(arch: Architecture) -> Compiler:
    rtc = hiprtc()
    if rtc.knows(arch):
        return rtc
    obstacles = []
    for clang in clangs():
        if (obstacle := clang.obstacle(arch)) is None:
            return clang
        obstacles.append(obstacle)
    advice = (
        f"The hipRTC at {rtc.path} does not know {arch.name}. Install a newer ROCm; or a recent "
        "clang and lld, with ROCm's device libraries in HIP_DEVICE_LIB_PATH."
    )
    raise UnsupportedError("\n".join([advice, *obstacles[:1]]))
