"""Teaches Flax's serialization our pytree class, and Orbax the type uint4.

Both are optional and slow to import, so each waits until the program imports it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax.numpy as jnp

from ck_jax._checkpoints.imports import after_import


def register(cls: type) -> None:
    after_import("flax.serialization", functools.partial(_register_with_flax, cls))
    after_import("orbax.checkpoint", _extend_orbax)


def _register_with_flax(cls: type, serialization: ModuleType) -> None:
    """Flax has its own list of classes, and does not consult JAX's."""

    def to_state(node: Any) -> dict[str, Any]:
        return {key.name: leaf for key, leaf in node.tree_flatten_with_keys()[0]}

    def from_state(target: Any, state: dict[str, Any]) -> Any:
        children, static = target.tree_flatten_with_keys()
        names = [key.name for key, _ in children]
        found = sorted(state) if isinstance(state, dict) else f"a {type(state).__name__}"
        if found != sorted(names):
            raise ValueError(
                f"The {cls.__name__} at {serialization.current_path()} has {names}, but the saved "
                f"state has {found}. Quantize the target as the saved one was."
            )
        return target.tree_unflatten(static, [state[name] for name in names])

    serialization.register_serialization_state(cls, to_state, from_state, override=True)


def _extend_orbax(ocp: ModuleType) -> None:
    for handler in (ocp.type_handlers.ArrayHandler, ocp.type_handlers.NumpyHandler):
        _store_uint4_as_uint8(handler)


def _store_uint4_as_uint8(handler: Any) -> None:
    """TensorStore has no uint4, so Orbax would raise. Other arrays pass through untouched."""
    serialize, deserialize = handler.serialize, handler.deserialize

    @functools.wraps(serialize)
    async def widening(self: Any, values: Sequence[Any], *rest: Any, **options: Any) -> Any:
        values = [x.astype(jnp.uint8) if _is_uint4(x) else x for x in values]
        return await serialize(self, values, *rest, **options)

    @functools.wraps(deserialize)
    async def narrowing(self: Any, infos: Any, args: Any = None, *rest: Any, **options: Any) -> Any:
        if not any(map(_is_uint4, args or ())):
            return await deserialize(self, infos, args, *rest, **options)
        wide = [dataclasses.replace(x, dtype=jnp.uint8) if _is_uint4(x) else x for x in args]
        loaded = zip(await deserialize(self, infos, wide, *rest, **options), args, strict=True)
        return [x.astype(jnp.uint4) if _is_uint4(wanted) else x for x, wanted in loaded]

    handler.serialize, handler.deserialize = widening, narrowing


def _is_uint4(x: Any) -> bool:
    return getattr(x, "dtype", None) == jnp.dtype(jnp.uint4)
