"""Reads from a code object whether it keeps values in scratch memory."""

import struct
from collections.abc import Iterator

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.sizes import ceil_div

_NOTE_SECTION, _CUDA_INFO_SECTION = 7, 0x70000000
_AMDGPU_METADATA = 32  # the type of the note that describes the kernels
_SIZED_FORMAT = 4  # attributes of the other formats take four bytes in all
_FRAME_SIZE = 0x11


def spills(code: bytes, arch: Architecture) -> bool:
    if arch.emulated or arch.vendor == "cpu":
        return False
    if arch.vendor == "amd":
        kernels = (k for note in _metadata_notes(code) for k in note["amdhsa.kernels"])
        return any(kernel[".private_segment_fixed_size"] for kernel in kernels)
    return any(map(_has_stack_frame, _sections(code, _CUDA_INFO_SECTION)))


def _sections(elf: bytes, wanted: int) -> list[bytes]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_bytes, count = struct.unpack_from("<HH", elf, 0x3A)
    headers = (struct.unpack_from("<4xI16xQQ", elf, table + k * entry_bytes) for k in range(count))
    return [elf[at : at + size] for kind, at, size in headers if kind == wanted]


def _metadata_notes(elf: bytes) -> Iterator[dict]:
    import msgpack  # not at the top, since the build imports ck_jax without it

    for section in _sections(elf, _NOTE_SECTION):
        at = 0
        while at < len(section):
            name_bytes, content_bytes, kind = struct.unpack_from("<III", section, at)
            at += 12 + 4 * ceil_div(name_bytes, 4)
            if kind == _AMDGPU_METADATA:
                yield msgpack.unpackb(section[at : at + content_bytes])
            at += 4 * ceil_div(content_bytes, 4)


def _has_stack_frame(section: bytes) -> bool:
    at = 0
    while at < len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, at)
        if attribute == _FRAME_SIZE and struct.unpack_from("<I", section, at + 8)[0]:
            return True
        at += 4 + (size if form == _SIZED_FORMAT else 0)
    return False
