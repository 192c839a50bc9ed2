"""The pytest plugin of `make test-sanitized`: every kernel that runs is native and instrumented."""

import pytest

from ck_jax._runtime import compile as compiling
from ck_jax._runtime import instances


@pytest.fixture(autouse=True, scope="session")
def _only_instrumented_kernels():
    compiled = compiling.compiled

    def instrumented(unit, arch, target):
        if arch.vendor != "cpu":
            pytest.skip("not a native CPU kernel")
        code = compiled(unit, arch, target)
        assert b"__asan_report" in code, "CXX does not instrument the kernels"
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "compiled", instrumented)
        patch.setattr(instances, "find", lambda unit, target: None)  # those are built without
        yield
