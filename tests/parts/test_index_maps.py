"""Index maps, and the plain JAX meaning of the programs that use them."""

import numpy as np
import pytest

from ck_jax._programs import emit
from ck_jax._programs.index_map import IndexMap, Level
from ck_jax._programs.interpret import interpret
from ck_jax._programs.program import Builder, Node, Result


def columns(extent, size, *levels, offset=0):
    return IndexMap((-1,), (extent,), tuple(Level(*level) for level in levels), offset, size)


WINDOW = columns(16, 8, (4, 12, 1, 1))
SWAPPED_PAIRS = columns(8, 8, (0, 8, 2, 2), (0, 2, 1, -1), offset=1)
INTERLEAVED_TABLE = columns(16, 4, (0, 16, 8, 0), (0, 8, 2, 1))
EVEN = columns(8, 4, (0, 8, 2, 1), (0, 1, 1, 0))


@pytest.mark.parametrize(
    ("index_map", "table", "pattern"),
    [
        (WINDOW, [-1] * 4 + [*range(8)] + [-1] * 4, (4, (0, 1, 2, 3))),
        (SWAPPED_PAIRS, [1, 0, 3, 2, 5, 4, 7, 6], (4, (1, 0, 3, 2))),
        (INTERLEAVED_TABLE, [0, 0, 1, 1, 2, 2, 3, 3] * 2, (2, (0, 0, 1, 1))),
        (EVEN, [0, -1, 1, -1, 2, -1, 3, -1], None),
    ],
)
def test_a_map_and_its_source_give_the_same_indices(index_map, table, pattern):
    assert index_map.table().tolist() == table
    assert index_map.pattern(4) == pattern
    assert index_map.is_contiguous(4) == (index_map is WINDOW)
    assert index_map.is_steady(4) == (pattern is not None)
    assert index_map.is_total == (-1 not in table)

    def evaluated(source):
        python = source.replace("u ", " ").replace("u)", ")").replace("/", "//")
        names = {"u32": lambda x: np.int64(x).astype(np.uint32), "i32": np.int32, "true": True}
        return eval(python, {**names, "p": np.arange(len(table))})

    inside = evaluated(emit.inside(index_map, "p"))
    assert np.where(inside, evaluated(emit.index(index_map, "p")), -1).tolist() == table


def test_results_share_a_buffer_and_a_gather_is_clamped():
    x, table = np.arange(24, dtype=np.float32).reshape(3, 8), np.float32([[10] * 4, [20] * 4])
    builder = Builder()
    value = builder.input("float32")
    row = builder.add(Node("index", "int32", param=-2))
    gathered = builder.gather("float32", (columns(8, 4, (0, 8, 4, 0), (0, 4, 1, 1)),), row, -2)
    rolled = builder.add(Node("partner", "float32", (value,), (1, 4)))
    halves = [(columns(8, 16, (0, 8, 1, 1), offset=offset),) for offset in (0, 8)]
    results = [
        Result(gathered, "float32", maps=halves[0]),
        Result(rolled, "float32", maps=halves[1], shares=True),
        Result(value, "float32", maps=(EVEN,)),
    ]
    joined, even = interpret(builder.finish(results), x, table)
    np.testing.assert_array_equal(joined[:, :8], np.tile(table[[0, 1, 1]], 2))
    np.testing.assert_array_equal(joined[:, 8:], x[:, [1, 2, 3, 0, 5, 6, 7, 4]])
    np.testing.assert_array_equal(even, x[:, ::2])
