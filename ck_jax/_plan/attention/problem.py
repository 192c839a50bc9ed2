"""What attention planners receive: a call's buffers as strided matrices, one for each head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ck_jax._errors import UnsupportedError
from ck_jax._plan.attention.spec import AttentionSpec, Saved
from ck_jax._plan.gemm.problem import Matrix, dense_matrix
from ck_jax._plan.launch import Buffer
from ck_jax._plan.sizes import Size, product
from ck_jax._programs.dtypes import accumulate_type

MOST_HEAD_DIM = 256
_MOST_LENGTH = 2**30  # kernels count positions in int32, somewhat past the end


@dataclass(frozen=True)
class AttentionProblem:
    """A batch of `m` queries against `n` keys.

    A kernel's flat `batch` index runs over (..., B, G, H / G), so it names one head of q. The
    matrices of k and v, and of their gradients, have a stride of 0 along the last of those axes.
    """

    spec: AttentionSpec
    batch: tuple[Size, ...]
    m: int
    n: int
    head_dim: int
    value_dim: int
    q: Matrix  # (m, head_dim)
    k: Matrix  # (n, head_dim)
    v: Matrix  # (n, value_dim)
    saved: Saved[Matrix] | None  # two of (m, value_dim), and three of (m, 1)
    captured: Mapping[str, tuple[Matrix, ...]]  # (m, n), where one row or one column broadcasts
    results: tuple[Matrix, ...]
    first_scratch: int  # the index of the first scratch buffer

    @property
    def batch_count(self) -> Size:
        return product(self.batch)

    @property
    def group(self) -> int:
        """How many heads of q share one of k and v."""
        assert isinstance(self.batch[-1], int)
        return self.batch[-1]

    @property
    def accumulate(self) -> str:
        return accumulate_type(self.q.dtype)

    def without(self, name: str) -> "AttentionProblem":
        """The problem without one of its spec's programs, and without that one's operands."""
        absent: dict[str, Any] = {name: None}
        captured = {own: arrays for own, arrays in self.captured.items() if own != name}
        return replace(self, spec=replace(self.spec, **absent), captured=captured)

    def batch_of(self, matrices: Sequence[Matrix]) -> tuple[Size, ...]:
        """`batch`, with 1 along the axes that all of `matrices` share."""
        varies = [any(x.batch_strides[i] != 0 for x in matrices) for i in range(len(self.batch))]
        return tuple(size if own else 1 for size, own in zip(self.batch, varies, strict=True))


def attention_problem(
    spec: AttentionSpec, operands: Sequence[Buffer], results: Sequence[Buffer]
) -> AttentionProblem:
    """Describes a call. Raises `UnsupportedError` for what no attention kernel takes."""
    roles = spec.by_role(operands)
    m, heads, head_dim = _known(roles.q.shape[-3:])
    n, groups, value_dim = _known(roles.v.shape[-3:])
    if max(head_dim, value_dim) > MOST_HEAD_DIM:
        raise UnsupportedError(
            f"a head is {max(head_dim, value_dim)} wide, and kernels take {MOST_HEAD_DIM} at most"
        )
    if max(m, n) > _MOST_LENGTH:
        raise UnsupportedError(f"kernels take no more than {_MOST_LENGTH} queries or keys")

    def of_tokens(buffer: Buffer) -> Matrix:
        *outer, length, count, width = buffer.shape
        whole = dense_matrix(replace(buffer, shape=(*outer, length, count * width)))
        group = count // groups
        within = (0 if groups == 1 else group * width, 0 if group == 1 else width)
        return replace(whole, columns=width, batch_strides=(*whole.batch_strides, *within))

    def of_scores(buffer: Buffer) -> Matrix:
        *outer, count, rows, columns = buffer.shape
        apart = (1, 1) if count == 1 else (groups, heads // groups)
        return replace(
            dense_matrix(replace(buffer, shape=(*outer, *apart, rows, columns))), buffer=buffer
        )

    def on_tokens(buffers: Sequence[Buffer], count: int) -> list[Matrix]:
        tokens = (replace(of_tokens(x), buffer=x) for x in buffers[:count])
        return [*tokens, *map(of_scores, buffers[count:])]

    sizes = zip(*(buffer.shape[:-3] for buffer in operands), strict=True)
    outer = (next((size for size in along if size != 1), 1) for along in sizes)
    matrices = spec.by_role(on_tokens(operands, 5 if roles.saved else 3))
    stored = on_tokens(results, {"forward": 1, "backward": 3, "captured": 0}[spec.kind])
    return AttentionProblem(
        spec=spec,
        batch=(*outer, groups, heads // groups),
        m=m,
        n=n,
        head_dim=head_dim,
        value_dim=value_dim,
        q=matrices.q,
        k=matrices.k,
        v=matrices.v,
        saved=matrices.saved,
        captured=matrices.captured,
        results=tuple(stored),
        first_scratch=results[-1].index + 1,
    )


def _known(sizes: Sequence[Size]) -> list[int]:
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) < len(sizes):
        raise UnsupportedError("the number of heads is symbolic; only batch sizes may be")
    return known
