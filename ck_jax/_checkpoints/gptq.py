"""GPTQ: `qweight` is packed along K and `qzeros` along N, and `g_idx` gives each row's group."""

from typing import NamedTuple

import numpy as np

from ck_jax._checkpoints import packing
from ck_jax._checkpoints.inputs import Config, Tensors
from ck_jax._checkpoints.weight import (
    FLOATS,
    INDICES,
    Weight,
    cannot_hold,
    check_symmetric,
    checked_group_index,
    from_codes,
    row_groups,
)

_VERSIONS = ("gptq", "gptq_v2")
_LAYOUT_KEYS = {"bits", "group_size", "sym", "desc_act", "pack_dtype"}


class _Options(NamedTuple):
    bits: int
    symmetric: bool
    ordered: bool
    less_one: bool  # version 1 stores each zero point less one
    borrows: bool  # GPTQModel subtracts those ones from whole words, so a 0 borrows from the next


def read(tensors: Tensors, config: Config) -> Weight:
    options = _options(config)
    bits = options.bits
    codes = packing.unpack(tensors.matrix("qweight", packing.WORDS).mT, bits).mT
    *stack, k, n = codes.shape
    size = config.group_size(k)
    groups = (*stack, -(-k // size))
    scale = tensors.get("scales", FLOATS, (*groups, n))
    words = tensors.get("qzeros", packing.WORDS, (*groups, packing.word_count(n, bits)))
    if options.borrows:
        zeros = packing.unpack(words + _ones(bits), bits)[..., :n]
    else:
        zeros = (packing.unpack(words, bits)[..., :n] + options.less_one) & (1 << bits) - 1
    index = None
    if "g_idx" in tensors or (options.ordered and size < k):
        index = checked_group_index("g_idx", tensors.get("g_idx", INDICES, (*stack, k), (k,)), size)
    # Kernels are faster with no zero points. The config decides, so that all layers are alike.
    is_signed = options.symmetric and (zeros == packing.middle(bits)).all()
    block = row_groups(codes, size)
    return from_codes(codes, None if is_signed else zeros, bits, scale, block, index)


def write(weight: Weight, config: Config) -> dict[str, np.ndarray]:
    options = _options(config)
    bits = options.bits
    k, n = weight.matrix_shape("GPTQ", (f"int{bits}", f"uint{bits}"))
    if k * bits % 32 or n * bits % 32:
        raise cannot_hold("GPTQ", f"its shape {k, n} is not in multiples of {32 // bits}")
    size = config.group_size(k)
    weight = weight.in_blocks("GPTQ", size, 1, ordered=options.ordered)
    codes, zeros = weight.codes("GPTQ", bits)
    if options.symmetric:
        check_symmetric("GPTQ", "sym=True", zeros, bits)
    if options.borrows:
        words = packing.pack(zeros, bits) - _ones(bits)
    else:
        words = packing.pack((zeros - options.less_one) & (1 << bits) - 1, bits)
    return {
        "qweight": packing.pack(codes.mT, bits).mT,
        "qzeros": words,
        "scales": weight.scale,
        "g_idx": weight.groups(size),
    }


def check_plain_layout(config: Config) -> None:
    """Refuses the options by which GPTQModel changes a layer of GPTQ or of AWQ."""
    config.choice("pack_dtype", ("int32",), "int32")
    config.refuse("rotation", "Such a model may need its activations rotated too.")
    for overrides in config.part("dynamic", {}).entries.values():
        if overrides and _LAYOUT_KEYS & {*overrides}:
            raise config.unsupported(
                "dynamic", "Give a copy of the config without it, and with this layer's options."
            )


def _options(config: Config) -> _Options:
    check_plain_layout(config)
    config.refuse("is_marlin_format", "Marlin's layout is not GPTQ's.")
    # Writers name the version by either key, or by both.
    version = config.choice(
        "format", _VERSIONS, config.choice("checkpoint_format", _VERSIONS, "gptq")
    )
    less_one = config.choice("checkpoint_format", (version,), version) == "gptq"
    by_gptqmodel = "gptqmodel:" in str(config.part("meta", {}).get("quantizer", "")).lower()
    return _Options(
        bits=config.choice("bits", (4, 8)),
        symmetric=config.choice("sym", (True, False), False),
        ordered=config.choice("desc_act", (True, False), False),
        less_one=less_one,
        borrows=less_one and by_gptqmodel,
    )


def _ones(bits: int) -> int:
    """The word whose every code is 1."""
    return 0x11111111 if bits == 4 else 0x01010101
