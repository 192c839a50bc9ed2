"""Which code runs an op. Ops read this once, while tracing, and pass it on as a parameter."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from ck_jax import _source
from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture, architecture
from ck_jax._plan.launch import Plan

# These are part of jit's cache key, so a change retraces.
_choice = jax.make_user_context(None)
_inquiry = jax.make_user_context(None)
_under_fuse = jax.make_user_context(False)

EXEMPT_SCOPE = "ck_jax_xla"  # the named scope of what `fuse` must leave alone


class Note(NamedTuple):
    """A remark for `explain` on the op that the user called at `line`."""

    text: str
    line: _source.Line | None


@dataclass(eq=False)
class Inquiry:
    """What `explain` collects while a function is traced and lowered.

    Before lowering, `explain` gives each distinct call an inquiry of its own. So a lowering rule,
    or any rule that it leads to, need only call `Backend.record` or `Backend.fall_back`, once.
    `explain` never compiles: a call that is planned at compile time must do so while it is lowered.
    """

    arch: str | None
    calls: list[Any] = field(default_factory=list)
    fallbacks: list[Note] = field(default_factory=list)
    advice: list[Note] = field(default_factory=list)
    left_by_fuse: dict[_source.Line | None, str] = field(default_factory=dict)  # with the reasons
    lines_under_xla: set[_source.Line | None] = field(default_factory=set)


@dataclass(frozen=True)
class Backend:
    name: str  # "auto", "kernel", "xla" or "emulate"
    arch: str | None = None  # None: that of the device
    inquiry: Inquiry | None = None
    # During an inquiry, the public function that read the backend, and the line that called it.
    op: str | None = None
    line: _source.Line | None = None
    # The mesh's chip, for a device's program that is lowered apart from that mesh.
    chip: Architecture | None = None
    is_lenient: bool = False  # whether a call with no kernel is never an error, as under `fuse`

    def __repr__(self) -> str:
        return f"{self.name}:{self.arch}" if self.arch else self.name

    @property
    def demands_kernel(self) -> bool:
        return self.name in ("kernel", "emulate")

    @property
    def is_for_gpu(self) -> bool:
        return self.arch != "cpu" if self.arch else jax.default_backend() == "gpu"

    def record(self, plan: Plan, code: Sequence[bytes], shapes: Sequence[Any]) -> None:
        """Tells `explain` that the call being lowered runs `plan`.

        `code` has a code object for each launch. `shapes` are those of the plan's operands and
        results, from which its grids are computed.
        """
        if self.inquiry is not None:
            self.inquiry.calls.append((plan, code, shapes))

    def note(self, reason: str) -> None:
        """Tells `explain` why some part runs in XLA."""
        if self.inquiry is not None:
            self.inquiry.fallbacks.append(Note(reason, self.line))

    def leave(self, reason: str, eqn: JaxprEqn) -> None:
        """Tells `explain` why `fuse` leaves a product or a norm as it is written."""
        line = _source.line_of(eqn.source_info.traceback) or self.line
        if self.inquiry is not None and eqn.primitive.name != "reduce_sum":
            self.inquiry.left_by_fuse[line] = reason
        else:
            replace(self, line=line).note(reason)

    def advise(self, advice: str) -> None:
        """Tells `explain` of a cost that the caller may not have meant, wherever the op runs."""
        if self.inquiry is not None:
            self.inquiry.advice.append(Note(advice, self.line))

    def fall_back(self, reason: str) -> None:
        """As `note`, but an error if the user asked for a kernel."""
        if self.demands_kernel and not self.is_lenient:
            raise UnsupportedError(
                f"{reason.rstrip('.')}. The backend {self!r} demands a kernel; "
                "under 'auto' this would run in XLA."
            )
        self.note(reason)


def _parse(name: object, arch: str | None, source: str) -> Backend:
    if isinstance(name, str):
        if name in ("auto", "kernel", "xla"):
            return Backend(name, arch)
        kind, _, chip = name.partition(":")
        if kind == "emulate" and arch is None and _can_emulate(chip):
            return Backend(kind, chip)
    raise ValueError(
        f"{source} is {name!r}, which is no backend. Use 'auto', 'kernel', 'xla', or "
        "'emulate:ARCH' (without `arch=`) with sm_90 or an AMD architecture: gfx90a, gfx942, "
        "gfx950, gfx1030, gfx1100, gfx1201 or a sibling."
    )


def _can_emulate(name: str) -> bool:
    try:
        arch = architecture(name)
    except UnsupportedError:
        return False
    return arch.vendor == "amd" or arch.family == "hopper"


@contextmanager
def _choosing(choice: Backend) -> Iterator[None]:
    is_exempt = choice.name == "xla" and is_under_fuse()
    with _choice(choice), jax.named_scope(EXEMPT_SCOPE) if is_exempt else nullcontext():
        yield


def under_fuse() -> Any:
    """Returns a context in which `backend("xla")` and `dequantize` leave marks in the trace."""
    return _under_fuse(True)


def is_under_fuse() -> bool:
    return _under_fuse.value


def backend(name: str, *, arch: str | None = None) -> Any:
    """A context manager that chooses what runs the ops traced inside it.

    Args:
        name: "auto" for a kernel wherever one exists and is not known to be slower, else XLA;
            "kernel" for a kernel or `UnsupportedError`; "xla" for the plain JAX reference; or
            "emulate:ARCH" for the kernels of an AMD GPU or of sm_90, run lane by lane on the CPU.
            Outside any such context, `CK_JAX_BACKEND` decides, and its default is "auto".
        arch: the GPU to compile for when it is not this machine's, as under `jax.export`.
    """
    if arch is not None and not isinstance(arch, str):
        raise TypeError(f"arch is {arch!r}; give a name such as 'gfx942' or 'sm_90'.")
    return _choosing(_parse(name, arch, "The backend's name"))


def inquiring(inquiry: Inquiry) -> Any:
    return _inquiry(inquiry)


def current() -> Backend:
    choice = _choice.value or _parse(
        os.environ.get("CK_JAX_BACKEND") or "auto", None, "CK_JAX_BACKEND"
    )
    inquiry = _inquiry.value
    if inquiry is None:
        return choice
    if inquiry.arch is not None:
        choice = Backend("kernel" if choice.demands_kernel else choice.name, inquiry.arch)
    line = _source.caller()
    if choice.name == "xla":
        inquiry.lines_under_xla.add(line)
    return replace(choice, inquiry=inquiry, op=_source.running_op(), line=line)
