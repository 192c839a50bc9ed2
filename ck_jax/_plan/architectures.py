"""The chips that plans are made for, as data."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from ck_jax._errors import UnsupportedError

_KIB = 1024


@dataclass(frozen=True)
class Architecture:
    name: str  # as the compiler knows it: "gfx942", "sm_90", "cpu"
    vendor: Literal["amd", "nvidia", "cpu"]
    family: str  # chips of one family run the same kernels
    wave_size: int
    shared_bytes: int  # the most that one block may use
    # Multiprocessors, CDNA's compute units, or RDNA's workgroup processors, which are two compute
    # units each. Drivers count so too. It is the device's number if one is present, else typical.
    cores: int
    emulated: bool = False

    @property
    def chiplets(self) -> int:
        """How many dies it has. Each has its own L2, and successive blocks go to them in turn."""
        return 8 if self.family in ("cdna3", "cdna4") else 1

    @property
    def is_timed(self) -> bool:
        """Whether the planners' comparisons with XLA and its libraries were measured on it."""
        return self.family == "hopper"

    def most_blocks(self, threads: int) -> int:
        """The longest first axis of a grid. HIP counts threads in 32 bits, CUDA blocks in 31."""
        return (2**32 // threads if self.vendor == "amd" else 2**31) - 1


CPU = Architecture("cpu", "cpu", "cpu", 1, 0, 1)

# pattern of the name: vendor, family, wave size, shared memory, cores
_GPUS: dict[str, tuple[Literal["amd", "nvidia"], str, int, int, int]] = {
    r"gfx90a": ("amd", "cdna2", 64, 64 * _KIB, 104),
    r"gfx94[0-2]": ("amd", "cdna3", 64, 64 * _KIB, 304),
    r"gfx950": ("amd", "cdna4", 64, 160 * _KIB, 256),
    r"gfx103[0-6]": ("amd", "rdna2", 32, 64 * _KIB, 36),
    r"gfx110[0-3]|gfx115[0-3]": ("amd", "rdna3", 32, 64 * _KIB, 48),
    r"gfx120[01]": ("amd", "rdna4", 32, 64 * _KIB, 32),
    r"sm_8[07]": ("nvidia", "ampere", 32, 163 * _KIB, 108),
    r"sm_8[689]": ("nvidia", "ampere", 32, 99 * _KIB, 84),
    r"sm_90": ("nvidia", "hopper", 32, 227 * _KIB, 132),
    r"sm_1\d\d": ("nvidia", "blackwell", 32, 99 * _KIB, 148),
}


def architecture(name: str, *, cores: int | None = None, emulated: bool = False) -> Architecture:
    """The architecture called `name`. Feature suffixes, as in "gfx90a:xnack-", are dropped."""
    if name == CPU.name:
        return CPU
    base = re.sub(r"^(sm_\d+)a$", r"\1", name.split(":")[0])
    for pattern, traits in _GPUS.items():
        if re.fullmatch(pattern, base):
            found = Architecture(base, *traits, emulated=emulated)
            # Few cores make small emulated problems take the paths of large real ones.
            return replace(found, cores=4 if emulated else cores or found.cores)
    raise UnsupportedError(
        f"ck_jax has no kernels for the architecture {name!r}. It knows gfx90a, gfx942, gfx950, "
        "gfx1030, gfx1100, gfx1201 and their siblings, and sm_80 and later."
    )
