"""The parts from which a planner puts together a kernel's generated `struct Problem`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Argument, Buffer, Launch, instantiate
from ck_jax._plan.sizes import Size

_STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Members:
    """A part of `struct Problem`. Parts join with `|`."""

    arguments: Mapping[str, Argument] = field(default_factory=dict)
    constants: Mapping[str, int | bool] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    code: str = ""
    nested: str = ""  # structs, which `types` may name

    def __or__(self, other: "Members") -> "Members":
        return Members(
            {**self.arguments, **other.arguments},
            {**self.constants, **other.constants},
            {**self.types, **other.types},
            self.code + other.code,
            self.nested + other.nested,
        )

    def compiled_in(self, names: Iterable[str]) -> "Members":
        """Returns the same members, with these arguments as constants if their values are known."""
        known = {name: x for name in names if isinstance(x := self.arguments.get(name), int)}
        rest = {name: x for name, x in self.arguments.items() if name not in known}
        return replace(self, arguments=rest, constants={**self.constants, **known})

    def launch(
        self,
        name: str,
        header: str,
        template: str,
        *,
        grid: Sequence[Size],
        block: int,
        blocks_per_core: int = 1,
        shared_bytes: int = 0,
        cluster: int = 1,
        overlaps: bool = False,
    ) -> Launch:
        """Calls `instantiate` with these members."""
        return instantiate(
            name,
            header,
            template,
            arguments=self.arguments,
            constants=self.constants,
            types=self.types,
            members=self.code,
            nested=self.nested,
            grid=grid,
            block=block,
            blocks_per_core=blocks_per_core,
            shared_bytes=shared_bytes,
            cluster=cluster,
            overlaps=overlaps,
        )


class Prepass(NamedTuple):
    """Launches that prepare something in scratch memory for a later kernel, such as a table."""

    launches: tuple[Launch, ...] = ()
    scratch: tuple[Buffer, ...] = ()
    members: Members = Members()  # through which the later kernel reads it


def dynamic_bytes(arch: Architecture, shared_bytes: int) -> int:
    """The dynamic shared memory of a kernel that calls `shared<T>()` on a T of this size."""
    return shared_bytes if arch.vendor == "nvidia" and shared_bytes > _STATIC_SHARED_BYTES else 0
