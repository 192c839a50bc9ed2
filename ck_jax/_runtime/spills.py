"""Reads from a code object whether it keeps values in scratch memory."""

import re
import struct

from ck_jax._plan.architectures import Architecture

_CUDA_INFO_SECTION = 0x70000000
_SIZED_FORMAT = 4  # attributes of the other formats take four bytes in all
_FRAME_SIZE = 0x11


def spills(code: bytes, arch: Architecture) -> bool:
    if arch.emulated or arch.vendor == "cpu":
        return False
    if arch.vendor == "amd":  # in the MessagePack note, where 0 is one zero byte
        return re.search(rb"\.private_segment_fixed_size[^\0]", code) is not None
    return any(map(_has_stack_frame, _cuda_info_sections(code)))


def _cuda_info_sections(elf: bytes) -> list[bytes]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_bytes, count = struct.unpack_from("<HH", elf, 0x3A)
    headers = (struct.unpack_from("<4xI16xQQ", elf, table + k * entry_bytes) for k in range(count))
    return [elf[at : at + size] for kind, at, size in headers if kind == _CUDA_INFO_SECTION]


def _has_stack_frame(section: bytes) -> bool:
    at = 0
    while at < len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, at)
        if attribute == _FRAME_SIZE and struct.unpack_from("<I", section, at + 8)[0]:
            return True
        at += 4 + (size if form == _SIZED_FORMAT else 0)
    return False
