"""A function with anchors, and the plain steps for which each anchor stands."""

from dataclasses import dataclass, field

from jax.extend.core import JaxprEqn

from ck_jax._programs.function import Function, Step, Value


@dataclass(frozen=True)
class Found:
    function: Function
    sources: dict[Step, list[Step]] = field(default_factory=dict)  # by anchor

    @property
    def anchored_values(self) -> list[Value]:
        return [value for anchor in self.sources for value in anchor.outputs]

    def origins(self, anchor: JaxprEqn) -> list[Step]:
        """Returns the plain steps of the anchor, which the partitioner may have copied."""
        own = (steps for a, steps in self.sources.items() if a.eqn.outvars is anchor.outvars)
        return next(own)
