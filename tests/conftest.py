"""Runs every test under the suite's backend: $CK_JAX_BACKEND, or else `emulate:gfx942`."""

import gc
import os

# JAX and ck_jax read these once, and the tests' subprocesses inherit them.
os.environ.setdefault("CK_JAX_BACKEND", "emulate:gfx942")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU
if os.environ["CK_JAX_BACKEND"].startswith("emulate"):
    os.environ["JAX_PLATFORMS"] = "cpu"
if os.environ.get("JAX_PLATFORMS") == "cpu":
    # XLA's own code takes longer to optimise than to run. The kernels are compiled as always.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import hypothesis
import jax
import pytest
from support import compilers, has_gpu, has_hopper, on_cpu
from support.compiling import take_code_from, use_quick_emitters

jax.config.update("jax_num_cpu_devices", 4)
if os.environ.get("JAX_PLATFORMS") == "cpu":
    use_quick_emitters()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Tracing makes many objects, and collecting them as often as usual is a tenth of the run."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU, and CK_JAX_BACKEND=kernel")
    if item.get_closest_marker("hopper") and not has_hopper():
        pytest.skip("needs a Hopper GPU, or CK_JAX_BACKEND=emulate:sm_90")
    for marker in item.iter_markers("compilers"):
        if hint := compilers.missing(*marker.args):
            if os.environ.get("CI") == "true":
                pytest.fail(hint, pytrace=False)
            pytest.skip(hint)


@pytest.fixture
def cpu_devices():
    """Four CPU devices. On a machine with a GPU, the test's kernels are emulated on them."""
    with on_cpu():
        yield jax.devices("cpu")


@pytest.fixture
def requested(monkeypatch):
    """The sources whose code lowering asks for. Nothing is compiled, and so nothing can run."""
    sources = []
    take_code_from(lambda launch, arch: sources.append(launch.source) or b"code", monkeypatch)
    monkeypatch.setattr("ck_jax._rules.plan_choice.spills", lambda code, arch: False)
    return sources


@pytest.fixture(autouse=True)
def chunks_of_any_size(monkeypatch):
    """A loss cuts even the tests' few logits into chunks."""
    monkeypatch.setattr("ck_jax._ops.loss.chunks._LEAST_BYTES", 0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
