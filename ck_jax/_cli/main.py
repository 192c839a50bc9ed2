"""The command line's arguments."""

import argparse
from collections.abc import Sequence

from ck_jax._cli import check


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m ck_jax",
        description="Runs every family of kernels under jit, vmap and grad on this machine, checks "
        "the results against float64, and times them beside plain JAX.",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="only the ops with such names")
    options = parser.parse_args(argv)
    return check.run(options.only)
