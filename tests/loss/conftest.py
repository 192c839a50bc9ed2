from unittest import mock

import pytest
from support import has_gpu

import ck_jax as ck
from ck_jax._rules import lowering


@pytest.fixture
def references():
    """Each kernel lowers to its plain JAX reference, which compiles sooner. A GPU runs them all."""
    if has_gpu():
        yield
        return
    refusal = ck.UnsupportedError("this test compiles no kernel")
    with ck.backend("auto"), mock.patch.object(lowering, "choose_plan", side_effect=refusal):
        yield
