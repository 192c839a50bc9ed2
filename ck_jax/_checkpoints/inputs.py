"""Checked access to a checkpoint's config and tensors. Each error names the entry at fault."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_REQUIRED: Any = object()

# The names in a safetensors file's header.
_SAFETENSORS_TYPES = {
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
}


class Config:
    """A `quantization_config`, or a part of one. An entry of None counts as absent."""

    def __init__(self, entries: Any, path: str = "config") -> None:
        if not isinstance(entries, Mapping):
            raise TypeError(
                f"{path} must be a dict, as in the model's config.json, but is {entries!r:.80}."
            )
        self.entries, self.path = entries, path

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.entries.get(key)
        if value is None and default is _REQUIRED:
            raise ValueError(f"{self.path} has no {key!r}. It has {_listed(self.entries)}.")
        return default if value is None else value

    def part(self, key: str, default: Any = _REQUIRED) -> "Config":
        return Config(self.get(key, default), f"{self.path}[{key!r}]")

    def choice(self, key: str, supported: Sequence[Any], default: Any = _REQUIRED) -> Any:
        value = self.get(key, default)
        wanted = value.lower() if isinstance(value, str) else value
        if wanted not in supported:
            raise self.unsupported(key, f"It must be {' or '.join(map(repr, supported))}.")
        return supported[supported.index(wanted)]

    def group_size(self, rows: int) -> int:
        """The rows in a group, where -1 stands for all."""
        size = self.get("group_size")
        if not _is_integer(size) or (size < 1 and size != -1):
            raise self.unsupported("group_size", "It must be a positive integer, or -1.")
        return rows if size == -1 else int(size)

    def sizes(self, key: str, count: int) -> tuple[int, ...]:
        sizes = self.get(key)
        is_list = isinstance(sizes, list | tuple) and len(sizes) == count
        if not is_list or not all(_is_integer(size) and size > 0 for size in sizes):
            raise self.unsupported(key, f"It must be a list of {count} positive integers.")
        return tuple(map(int, sizes))

    def dtype(self, key: str, default: Any = _REQUIRED) -> np.dtype:
        try:
            return jnp.dtype(self.get(key, default))
        except TypeError:
            raise self.unsupported(key, "It must name a dtype.") from None

    def refuse(self, key: str, reason: str) -> None:
        """Raises if the option `key` is in use."""
        if self.get(key, None):
            raise self.unsupported(key, reason)

    def unsupported(self, key: str, advice: str) -> ValueError:
        value = self.entries.get(key)
        return ValueError(f"{self.path} has {key}={value!r:.200}, which is not supported. {advice}")


class Tensors:
    """One layer's tensors, by their last names. Those that nothing asks for are ignored."""

    def __init__(self, entries: Any) -> None:
        if not isinstance(entries, Mapping):
            raise TypeError(f"tensors must be a dict of arrays, but is a {type(entries).__name__}.")
        self.entries = {name: x for name, x in entries.items() if x is not None}

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def get(self, name: str, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> np.ndarray:
        """The tensor `name`, which must have one of `dtypes`, and one of any `shapes`."""
        if name not in self:
            raise ValueError(
                f"The tensor {name!r} is missing, and this config needs it. Give one layer's "
                f"tensors by their last names; these are {_listed(self.entries)}."
            )
        x = as_numpy(self.entries[name], f"The tensor {name!r}")
        if x.dtype.name not in dtypes:
            raise ValueError(
                f"The tensor {name!r} has dtype {x.dtype}, but this config stores it as "
                f"{' or '.join(dtypes)}."
            )
        if shapes and x.shape not in shapes:
            raise ValueError(
                f"The tensor {name!r} has shape {x.shape}, but the config's bits and group or "
                f"block size, and the other tensors, make it {shapes[0]}."
            )
        return x

    def matrix(self, name: str, dtypes: Sequence[str], rank: int = 2) -> np.ndarray:
        """The tensor whose shape decides the others'. Axes before its last `rank` are a stack."""
        x = self.get(name, dtypes)
        if x.ndim < rank or not x.size:
            raise ValueError(
                f"The tensor {name!r} has shape {x.shape}; it must have at least {rank} axes, and "
                "not be empty."
            )
        return x


def as_numpy(x: Any, name: str) -> np.ndarray:
    """An array of NumPy, JAX or PyTorch, or an entry of `safetensors.deserialize`, in NumPy."""
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{name} is traced. Read and write checkpoints outside jax.jit and vmap.")
    if isinstance(x, np.ndarray | np.generic | jax.Array):
        return np.asarray(x)
    if hasattr(x, "__dlpack__"):  # NumPy's own import has neither bfloat16 nor fp8
        return np.asarray(jnp.from_dlpack(x))
    if isinstance(x, Mapping) and x.keys() >= {"dtype", "shape", "data"}:
        if x["dtype"] not in _SAFETENSORS_TYPES:
            raise ValueError(f"{name} has dtype {x['dtype']}, which no supported format uses.")
        dtype = jnp.dtype(_SAFETENSORS_TYPES[x["dtype"]])
        return np.frombuffer(x["data"], dtype, math.prod(x["shape"])).reshape(x["shape"])
    raise TypeError(f"{name} must be an array, but is a {type(x).__name__}.")


def _is_integer(x: Any) -> bool:
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def _listed(names: Mapping[str, Any]) -> str:
    first = [*map(repr, names)][:12]
    return ", ".join(first) + ", ..." * (len(names) > len(first)) or "none"
