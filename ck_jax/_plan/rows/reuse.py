"""Which values a kernel keeps for its later loops, and which it computes again.

Computing again takes no room, so it is the rule. But if every loop of a long chain started from
the operands, the code and the time to compile it would grow as the square of the program.
"""

from collections.abc import Collection, Iterable, Sequence

from ck_jax._programs.program import Program

# The functions of ffi/arch/fast_math.h, and then those of the target's math library as well.
POLYNOMIALS = {"exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc"}
FUNCTIONS = POLYNOMIALS | {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "pow", "rem"}
FUNCTIONS |= {"sinh", "cosh", "asinh", "acosh", "atanh", "cbrt", "log2"}
_FUNCTION_COST = 16  # in plain operations


def worth_keeping(
    program: Program, loops: Sequence[Sequence[int]], at_hand: Collection[int], most_repeated: int
) -> dict[int, range]:
    """The nodes to keep, each with the loops from the one that computes it to its last reader.

    `loops` has the nodes that each loop must give, and `at_hand` those that every loop can read.
    A node is kept if it would take more than `most_repeated` operations to compute again.
    """
    first: dict[int, int] = {}  # the first loop to compute each node
    kept: dict[int, range] = {}

    def computed(roots: Iterable[int]) -> list[int]:
        return program.ancestors(roots, [*at_hand, *kept])

    def read(roots: Sequence[int], nodes: Iterable[int]) -> set[int]:
        return {*roots, *(arg for i in nodes for arg in program.nodes[i].args)}

    for loop, roots in enumerate(loops):
        new = [i for i in computed(roots) if i not in first]
        for node in sorted(read(roots, new).intersection(first)):
            if cost(program, computed([node])) > most_repeated:
                kept[node] = range(first[node], loop + 1)
        for node in read(roots, computed(roots)).intersection(kept):
            kept[node] = range(first[node], loop + 1)
        first |= dict.fromkeys(new, loop)
    return kept


def shared_arrays(program: Program, kept: dict[int, range]) -> dict[int, int]:
    """For each kept node, the first node to have used its array. A chain needs only two arrays."""
    arrays: dict[int, int] = {}
    busy_until: dict[int, int] = {}
    for node in sorted(kept, key=lambda node: kept[node].start):
        free = (
            array
            for array, end in busy_until.items()
            if end <= kept[node].start and program.nodes[array].dtype == program.nodes[node].dtype
        )
        arrays[node] = next(free, node)
        busy_until[arrays[node]] = kept[node].stop
    return arrays


def cost(program: Program, nodes: Iterable[int]) -> int:
    """About how many plain operations these nodes take."""
    ops = (program.nodes[i].op for i in nodes)
    return sum(_FUNCTION_COST if op in FUNCTIONS else 1 for op in ops)
