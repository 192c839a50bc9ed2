"""Packs *codes*, the unsigned fields of 4 or 8 bits that formats store, lowest bits first."""

from typing import Any

import jax.numpy as jnp
import numpy as np

WORDS = ("int32", "uint32")


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """The codes along the last axis of `words`, as uint8."""
    octets = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)
    if bits == 8:
        return octets
    codes = np.empty((*octets.shape[:-1], 2 * octets.shape[-1]), np.uint8)
    codes[..., 0::2], codes[..., 1::2] = octets & 15, octets >> 4
    return codes


def pack(codes: np.ndarray, bits: int, word: Any = "<i4") -> np.ndarray:
    """The inverse of `unpack`. Zeros fill the last word."""
    spare = -codes.shape[-1] % (8 * np.dtype(word).itemsize // bits)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, spare)])
    octets = codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4
    return np.ascontiguousarray(octets).view(word)


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def middle(bits: int) -> int:
    """The code of a signed 0."""
    return 1 << bits - 1


def unsigned(codes: np.ndarray, bits: int) -> np.ndarray:
    return codes.view(jnp.uint4 if bits == 4 else np.uint8)


def signed(codes: np.ndarray, bits: int) -> np.ndarray:
    """`codes - middle(bits)`, which in two's complement flips the top bit."""
    return (codes ^ middle(bits)).view(jnp.int4 if bits == 4 else np.int8)


def bit_patterns(x: np.ndarray, bits: int) -> np.ndarray:
    """The bits of each element of a type of at most one byte."""
    return x.view(np.uint8) & (1 << bits) - 1
