"""Makes `benchmarks` importable. It comes last, so an installed ck_jax is still the one tested."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
