"""The steps into which a function is partitioned, beside JAX's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ck_jax._engine import anchors
from ck_jax._plan.conv.windows import Windows
from ck_jax._programs.flatten import Flat, flatten
from ck_jax._programs.function import Function, Step
from ck_jax._programs.region import Region


@dataclass(eq=False, kw_only=True)
class Call(Step):
    """A step that runs `fn` as it is, and that no kernel takes in. Its `eqn` has no effects."""

    NAME = "call"

    fn: Callable[..., Sequence[Any]]

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.fn(*args)


@dataclass(eq=False, kw_only=True)
class Passage(Call):
    """An identity that belongs to the group of the kernel before it.

    That group's backward then gets the cotangent of the result, and adds it in an epilogue.
    """


def unmarked(marker: Step) -> list[Step]:
    """Returns steps that pass on the operands of the identity `marker`, and bind nothing."""
    pairs = zip(marker.inputs, marker.outputs, strict=True)
    return [Call(marker.eqn, [x], [y], fn=lambda same: [same]) for x, y in pairs]


@dataclass(eq=False, kw_only=True)
class Kernel(Step):
    """An anchor with the work that fuses around it. Calling it binds both again, unfused.

    Its inputs are the factors of its products, then the leaves: the region's other inputs.
    """

    NAME = "kernel"

    region: Region
    products: Sequence[Step] = ()  # none for a rows kernel; two that are only added; or else one
    overwrites: bool = False  # whether the first result may take the first leaf's buffer
    known_flat: Flat | None = None  # of this very region, if the partitioner has flattened it

    @property
    def windows(self) -> Windows | None:
        """Those of its product, if that is a convolution."""
        return self.products[0].eqn.params["spec"].windows if self.products else None

    @property
    def factor_count(self) -> int:
        return sum(len(product.inputs) for product in self.products)

    def flat(self) -> Flat:
        """Returns the region's program, whose first inputs are the products' accumulators."""
        accumulators = sum(len(product.outputs) for product in self.products)
        return self.known_flat or flatten(self.region, accumulators)

    def computing(self, function: Function) -> "Kernel":
        """Returns the same anchor, followed by `function` in place of the region's own."""
        return replace(self, region=replace(self.region, function=function), known_flat=None)

    def __call__(self, *args: Any) -> Sequence[Any]:
        if not self.products:
            with self.source():
                own = anchors.rows(args, self.region.space)
            return self.region.function(*own)
        rest, leaves = iter(args), list(args[self.factor_count :])
        if self.overwrites:
            leaves[0] = anchors.overwritable(leaves[0])
        accumulators = [y for p in self.products for y in p(*(next(rest) for _ in p.inputs))]
        return self.region.function(*accumulators, *leaves)
