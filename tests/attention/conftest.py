import jax
import pytest
from support import has_gpu

import ck_jax as ck
from ck_jax._plan.attention import select, tiled


@pytest.fixture
def quickest():
    """A GPU's kernels if there is one, and otherwise the tiled loop, which needs no compiler."""
    with ck.backend("kernel" if has_gpu() else "xla"):
        yield


@pytest.fixture
def portable(monkeypatch):
    """Leaves Hopper's own kernels out."""
    monkeypatch.setattr(select, "_PLANNERS", (tiled.tiled_attention_plans,))
    jax.clear_caches()
    yield
    jax.clear_caches()
