"""The transformation `fuse`: traces a function of any pytrees, and runs its rewritten program."""

import functools
import gc
import types
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from ck_jax import _backend
from ck_jax._fuse.linen import with_linen_scope
from ck_jax._fuse.rewrite import rewritten
from ck_jax._fuse.stateful import with_nnx_state

P = ParamSpec("P")
R = TypeVar("R")

_is_off = jax.make_user_context(False)
_innermost: ContextVar[Any] = ContextVar("innermost_fuse", default=None)  # see `_place`
_ARRAY = object()  # stands for an array among the leaves of a result


def switched_off() -> Any:
    """Returns a context in which `fuse` changes nothing, while explicit ops keep their kernels."""
    return _is_off(True)


def fuse(fn: Callable[P, R]) -> Callable[P, R]:
    """Returns `fn` with its products, norms, attention and loss, and the work around, in kernels.

    The result takes and gives what `fn` does, and its values and gradients differ by rounding
    alone. Apply it inside the other transformations, as in `jax.jit(jax.grad(ck.fuse(loss)))`.

    Args:
        fn: a function that JAX can trace, or a module. It may take and give any pytrees, whose
            leaves stay as they are unless they are arrays. Flax NNX objects are updated in place.
    """
    if not callable(fn):
        raise TypeError(
            f"fuse takes a function, as in ck.fuse(f)(x), but was given a {type(fn).__name__}."
        )

    # A function's attributes are marks, such as `nn.compact`'s. A module's are its state.
    @functools.wraps(fn, updated=["__dict__"] * isinstance(fn, types.FunctionType))
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        backend = _backend.current()
        # An enclosing `fuse` sees more, such as the `dequantize` that made an argument.
        if backend.name == "xla" or _is_off.value or _innermost.get() == _place(backend):
            return fn(*args, **kwargs)
        call = functools.partial(_call, replace(backend, is_lenient=True, op=None))
        return with_linen_scope(functools.partial(with_nnx_state, call), fn, args, kwargs)

    return fused


def _place(backend: _backend.Backend) -> Any:
    """Returns what two calls share if no transformation or change of backend lies between them."""
    return get_opaque_trace_state(), backend.name, backend.arch


def _call(backend: _backend.Backend, thunk: Callable[[], Any]) -> Any:
    """Returns `thunk()`, fused. All that it closes over becomes an input of its trace."""
    outcome = []

    def arrays() -> list[jax.Array]:
        token = _innermost.set(_place(backend))
        try:
            leaves, tree = jax.tree.flatten(thunk())
        finally:
            _innermost.reset(token)
        for leaf in leaves:
            _refuse_hidden_arrays(leaf)
        outcome.append((tree, [_ARRAY if isinstance(x, jax.Array) else x for x in leaves]))
        return [x for x in leaves if isinstance(x, jax.Array)]

    arrays.__name__ = arrays.__qualname__ = "the function under ck.fuse"  # in JAX's errors
    with _backend.under_fuse():
        program = jax.make_jaxpr(arrays)()
    results, ((tree, leaves),) = iter(rewritten(program, backend)()), outcome
    return jax.tree.unflatten(tree, [next(results) if x is _ARRAY else x for x in leaves])


def _refuse_hidden_arrays(leaf: Any) -> None:
    """A result that is no array is returned as it is, so a traced array in it would be useless."""
    fields = () if isinstance(leaf, jax.core.Tracer) or callable(leaf) else gc.get_referents(leaf)
    nested = gc.get_referents(*(x for x in fields if type(x) in (dict, list, tuple)))
    if any(isinstance(x, jax.core.Tracer) for x in (*fields, *nested)):
        raise TypeError(
            f"The fused function returns arrays in an object of type {type(leaf).__name__}, "
            "which is no pytree. Return a tuple or a dict, or register the class, as with "
            "jax.tree_util.register_dataclass."
        )
