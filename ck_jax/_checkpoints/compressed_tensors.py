"""compressed-tensors: every tensor has N before K, and integers are signed.

"pack-quantized" offsets them by half their range and packs them into int32: `weight_packed` along
K, and `weight_zero_point` along N. The other formats keep an element of `weight` in each byte.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ck_jax._checkpoints import fp8, packing
from ck_jax._checkpoints.compressed_scheme import Scheme, scheme_of
from ck_jax._checkpoints.inputs import Config, Tensors
from ck_jax._checkpoints.weight import (
    FLOATS,
    INDICES,
    Weight,
    cannot_hold,
    check_symmetric,
    checked_group_index,
    exactly,
    from_codes,
    matrix_block,
    row_groups,
    runs,
)

_NAME = "compressed-tensors"
_ZERO_TYPES = ("int8", "float8_e4m3fn", *FLOATS)


def read(tensors: Tensors, config: Config) -> Weight:
    scheme = scheme_of(config)
    values = fp8.read_values(tensors) if scheme.is_float else _read_codes(tensors, scheme)
    *stack, k, n = values.shape
    rows, columns = scheme.block(k, n)
    shapes = [(*stack, -(-n // columns), -(-k // rows))]
    if scheme.strategy == "tensor":
        shapes += [(*stack, 1), (*stack,), (1,), ()]

    def laid_out(x: np.ndarray) -> np.ndarray:
        is_scalar = scheme.strategy == "tensor" and x.size == 1
        return x.reshape(()) if is_scalar else x.reshape(shapes[0]).mT

    scale = laid_out(tensors.get("weight_scale", FLOATS, *shapes))
    zeros = _read_zeros(tensors, scheme, shapes)
    index = _read_group_index(tensors, scheme, values.shape, rows)
    is_tiled = scheme.strategy == "block"
    block = matrix_block(values, rows, columns) if is_tiled else row_groups(values, rows)
    zeros = None if zeros is None else laid_out(zeros)
    if scheme.is_float:
        return Weight(values, scale, block, zero_point=zeros, group_index=index)
    return from_codes(values, zeros, scheme.bits, scale, block, index)


def _read_codes(tensors: Tensors, scheme: Scheme) -> np.ndarray:
    if not scheme.is_packed:
        return _offset("weight", tensors.matrix("weight", ("int8",)), scheme.bits).mT
    words = tensors.matrix("weight_packed", packing.WORDS)
    # A stack has one shape of its own, or a stack of its matrices' shapes.
    sizes = tensors.get("weight_shape", INDICES, (words.ndim,), (*words.shape[:-2], 2))
    k = int(sizes.flat[-1])
    shape = (*words.shape[:-1], k)[-sizes.shape[-1] :]
    if (sizes != shape).any() or words.shape[-1] != packing.word_count(k, scheme.bits):
        raise ValueError(
            f"The tensor 'weight_packed' has shape {words.shape}, which disagrees with "
            f"num_bits={scheme.bits} and the tensor 'weight_shape', {sizes.tolist()}."
        )
    return packing.unpack(words, scheme.bits)[..., :k].mT


def _read_zeros(
    tensors: Tensors, scheme: Scheme, shapes: list[tuple[int, ...]]
) -> np.ndarray | None:
    name = "weight_zero_point"
    if scheme.symmetric:  # early releases saved the zeros all the same
        if name in tensors and tensors.get(name, _ZERO_TYPES).astype(np.float32).any():
            raise ValueError(f"The config has symmetric=True, but the tensor {name!r} is not 0.")
        return None
    if scheme.is_float:
        zeros = tensors.get(name, (*_ZERO_TYPES, "uint8"), *shapes)
        return zeros.view(jnp.float8_e4m3fn) if zeros.dtype == np.uint8 else zeros
    types = ("int8", *packing.WORDS * scheme.packs_zeros)
    if tensors.get(name, types).dtype == np.int8:
        return _offset(name, tensors.get(name, types, *shapes), scheme.bits)
    *stack, n, groups = shapes[0]
    words = tensors.get(name, types, (*stack, packing.word_count(n, scheme.bits), groups))
    return packing.unpack(words.mT, scheme.bits)[..., :n].mT


def _read_group_index(
    tensors: Tensors, scheme: Scheme, shape: tuple[int, ...], size: int
) -> np.ndarray | None:
    name = "weight_g_idx"
    if name not in tensors and not scheme.ordered:
        return None
    index = tensors.get(name, INDICES, shape[:-1], shape[-2:-1])
    if (index == -1).all():  # it was never set
        return None
    if not _fills_groups(index, size):
        raise ValueError(f"The tensor {name!r} does not put group_size={size} rows in each group.")
    return checked_group_index(name, index, size)


def _fills_groups(index: np.ndarray, size: int) -> bool:
    """The library sorts the rows by their index and then cuts them evenly, so it needs this."""
    return bool((np.sort(index) == runs(index.shape[-1], size)).all())


def _offset(name: str, x: np.ndarray, bits: int) -> np.ndarray:
    """The codes of signed integers that take a byte each."""
    if x.min() < -packing.middle(bits) or x.max() >= packing.middle(bits):
        raise ValueError(f"The tensor {name!r} has values that num_bits={bits} cannot hold.")
    return np.asarray(np.add(x.view(np.uint8), packing.middle(bits)))


def write(weight: Weight, config: Config) -> dict[str, np.ndarray]:
    scheme = scheme_of(config)
    types = ("float8_e4m3fn",) if scheme.is_float else (f"int{scheme.bits}", f"uint{scheme.bits}")
    k, n = weight.matrix_shape(_NAME, types)
    rows, columns = scheme.block(k, n)
    weight = weight.in_blocks(_NAME, rows, columns, ordered=scheme.ordered)
    tensors = (_write_floats if scheme.is_float else _write_integers)(weight, scheme)
    tensors["weight_scale"] = weight.scale.mT
    if scheme.strategy == "tensor" and weight.values.ndim == 2:
        for name in {"weight_scale", "weight_zero_point"} & tensors.keys():
            tensors[name] = tensors[name].reshape(1)
    if scheme.ordered:
        tensors["weight_g_idx"] = index = weight.groups(rows)
        if not _fills_groups(index, rows):
            raise cannot_hold(_NAME, f"its group_index does not put {rows} rows in each group")
    return tensors


def _write_floats(weight: Weight, scheme: Scheme) -> dict[str, np.ndarray]:
    if scheme.symmetric:
        weight.check_no_zero_point(_NAME)
        return {"weight": weight.values.mT}
    zeros = np.zeros(weight.scale.shape) if weight.zero_point is None else weight.zero_point
    if (narrow := exactly(zeros, jnp.float8_e4m3fn)) is None:
        raise cannot_hold(_NAME, "its zero points are not all float8_e4m3fn numbers")
    return {"weight": weight.values.mT, "weight_zero_point": narrow.mT}


def _write_integers(weight: Weight, scheme: Scheme) -> dict[str, np.ndarray]:
    bits = scheme.bits
    codes, zeros = weight.codes(_NAME, bits)

    def in_bytes(x: np.ndarray) -> np.ndarray:
        return (x.mT - packing.middle(bits)).view(np.int8)

    if scheme.is_packed:
        shape = np.array(codes.mT.shape, np.int64)
        tensors = {"weight_packed": packing.pack(codes.mT, bits), "weight_shape": shape}
    else:
        tensors = {"weight": in_bytes(codes)}
    if scheme.symmetric:
        check_symmetric(_NAME, "symmetric=True", zeros, bits)
    else:
        stored = packing.pack(zeros, bits).mT if scheme.packs_zeros else in_bytes(zeros)
        tensors["weight_zero_point"] = stored
    return tensors


def exact_config(weight: Weight) -> dict[str, Any] | None:
    """The config that gives back `weight` with its types and blocks, if there is one.

    There is none for fp8, which safetensors cannot load into NumPy or JAX.
    """
    values, zero_point = weight.values, weight.zero_point
    symmetric = zero_point is None
    if values.dtype.name not in (("int4", "int8") if symmetric else ("uint4", "uint8")):
        return None
    if zero_point is not None and zero_point.dtype != values.dtype:
        return None
    *stack, k, n = values.shape
    size = weight.block[-2] if weight.block else k
    if weight.block is None and weight.scale.shape == (*stack, 1, n):
        strategy: dict[str, Any] = {"strategy": "channel"}
    elif weight.block is None and weight.scale.shape == () and not stack:
        strategy = {"strategy": "tensor"}
    elif weight.block and weight.block == row_groups(values, size) and size > 1 and k % size == 0:
        strategy = {"strategy": "group", "group_size": size}
    else:
        return None
    weights = {"type": "int", "num_bits": int(values.dtype.name[-1]), "symmetric": symmetric}
    return {
        "quant_method": _NAME,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights | strategy}},
    }
