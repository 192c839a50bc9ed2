"""Chooses the wave tile of the DPP GEMM, which multiplies float16 without a matrix unit."""

from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.sizes import ceil_div

# (rows, columns). A lane holds rows * columns / 32 sums, and each value it loads serves them all.
DPP_TILES = ((16, 16), (8, 32), (32, 8), (8, 16), (4, 32), (4, 16), (2, 32), (2, 16), (1, 32))


def select_dpp_tile(dtype: str, m: int, n: int, arch: Architecture) -> tuple[int, int]:
    """The tile that covers an (m, n) result in the fewest instructions."""
    if arch.family not in ("rdna2", "rdna3"):
        raise UnsupportedError(
            f"The DPP GEMM needs gfx103x or gfx11, whose dot product takes a DPP8 modifier; "
            f"{arch.name} has none."
        )
    if dtype != "float16":
        raise UnsupportedError(f"The DPP GEMM multiplies only float16, not {dtype}.")

    def instructions(tile: tuple[int, int]) -> int:
        rows, columns = tile
        dots, loads = rows * columns // arch.wave_size, 1
        # Beyond a few tiles, padding no longer matters.
        return ceil_div(min(m, 64), rows) * ceil_div(min(n, 64), columns) * (dots + loads)

    return min(DPP_TILES, key=instructions)
