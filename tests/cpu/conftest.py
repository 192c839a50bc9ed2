"""These tests run the native CPU kernels, whatever the suite's backend is."""

import jax
import pytest

import ck_jax as ck


@pytest.fixture(autouse=True)
def _natively():
    with jax.default_device(jax.devices("cpu")[0]), ck.backend("kernel"):
        yield
