import pytest
from support import has_gpu, references_for_kernels

import ck_jax as ck


@pytest.fixture
def references():
    """Each kernel lowers to its plain JAX reference, which compiles sooner. A GPU runs them all."""
    if has_gpu():
        yield
        return
    with ck.backend("auto"), references_for_kernels():
        yield
