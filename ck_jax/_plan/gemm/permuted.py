"""A permuted result, such as heads first, as the kernels see it: a matrix whose rows overlap.

Element (t, h * D + d) of the product goes to `t * D + (h * T * D + d)`. So the rows are D apart,
and an index map takes each column to the term in brackets.
"""

from dataclasses import replace

import numpy as np

from ck_jax._errors import UnsupportedError
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._programs.index_map import OUTSIDE, fit
from ck_jax._programs.program import Result


def with_permutations(problem: GemmProblem) -> GemmProblem:
    """Returns the same problem with strides and index maps in place of each permutation."""
    program = problem.spec.epilogue
    if not any(result.permutation for result in program.results):
        return problem
    results, matrices = zip(*map(_unpermuted, program.results, problem.results), strict=True)
    spec = replace(problem.spec, epilogue=replace(program, results=results))
    return replace(problem, spec=spec, results=matrices)


def _unpermuted(result: Result, matrix: Matrix) -> tuple[Result, Matrix]:
    if result.permutation is None:
        return result, matrix
    *batch, height, width = matrix.buffer.shape
    assert isinstance(height, int) and isinstance(width, int)
    rows, columns = result.permutation.offsets((height, width), result.maps)
    pitch = result.permutation.sizes[result.permutation.order[-1]]
    rows = np.where(rows == OUTSIDE, OUTSIDE, rows // pitch)
    count, length = int(rows.max()) + 1, -(-(int(columns.max()) + 1) // pitch) * pitch
    maps = [fit(columns, [-1], [len(columns)], length)]
    if not np.array_equal(rows, np.arange(len(rows))):
        maps.insert(0, fit(rows, [-2], [len(rows)], count))
    if None in maps:
        raise UnsupportedError("The transpose of this result follows no regular pattern.")
    buffer = replace(matrix.buffer, shape=(*batch, height * width // pitch, pitch))
    return (
        replace(result, maps=tuple(filter(None, maps)), permutation=None),
        replace(matrix, buffer=buffer, rows=count, columns=length, row_stride=pitch),
    )
