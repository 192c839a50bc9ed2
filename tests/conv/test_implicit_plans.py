"""Which main loop takes a convolution on sm_90, and whether `auto` prefers it to cuDNN."""

import re

import jax
import pytest
from conv_oracle import Case

import ck_jax as ck
from ck_jax._plan.conv import hopper, implicit, select


def layer(channels, features, size=56, window=3, **options):
    return Case.of((64, size, size, channels), (window, window), features, **options)


# The case, its type and its epilogue; then a pattern for the kernel, and whether it is preferred.
CHOICES = {
    "few features": (layer(64, 64), "bfloat16", None, "hopper.*halo", True),
    "strided": (layer(128, 128, strides=2), "float16", None, "hopper(?!.*halo)", True),
    "patches": (layer(32, 768, 64, 16, strides=16), "bfloat16", None, "hopper", True),
    "large groups": (layer(256, 256, groups=2), "bfloat16", None, "hopper", True),
    "unaligned": (layer(36, 36), "bfloat16", None, "hopper", True),
    "padded boxes, ReLU": (layer(96, 192), "bfloat16", jax.nn.relu, "hopper", False),
    "padded boxes, SiLU": (layer(96, 96), "bfloat16", jax.nn.silu, "hopper", True),
    "few channels": (layer(16, 64), "bfloat16", jax.nn.silu, "hopper", False),
    "three features": (layer(128, 3), "bfloat16", None, "hopper", False),
    "a padded kernel": (layer(128, 40), "bfloat16", None, "repack.*hopper", True),
    "float32": (layer(64, 64), "float32", jax.nn.silu, "mma_sync", False),
    "groups of 48": (layer(96, 96, groups=2), "bfloat16", None, "hopper", True),
    "groups across instructions": (layer(80, 80, groups=2), "bfloat16", None, "mma_sync", False),
    "beyond TMA's strides": (layer(64, 64, strides=9), "bfloat16", None, "mma_sync", False),
    "beyond TMA's corners": (layer(64, 64, padding=129), "bfloat16", None, "mma_sync", False),
}


@pytest.mark.parametrize("name", CHOICES)
def test_the_first_plan(name, monkeypatch):
    case, dtype, epilogue, pattern, is_preferred = CHOICES[name]
    found = []

    def record(problem, arch):
        planners = hopper.hopper_conv_plans, implicit.implicit_plans
        found.append(next(plan for planner in planners for plan in planner(problem, arch)))
        return ()  # so nothing is compiled

    monkeypatch.setattr(select, "_PLANNERS", (record,))
    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in (case.image, case.kernel))
    with ck.backend("auto"):
        ck.explain(lambda x, w: case.conv(x, w, epilogue=epilogue), *shapes, arch="sm_90")
    assert re.search(pattern, " ".join(launch.name for launch in found[0].launches))
    assert (found[0].slower_than_xla is None) == is_preferred


@pytest.mark.parametrize(("channels_first", "is_kernel"), [(False, True), (True, False)])
def test_a_float32_pointwise_kernel_must_save_a_pass(channels_first, is_kernel, requested):
    def conv(x, w):
        return ck.conv(x, w, channels_first=channels_first, epilogue=jax.nn.gelu)

    image, kernel = (40, 24, 24, 192), (1, 1, 192, 384)
    shapes = ((40, 192, 24, 24), kernel[::-1]) if channels_first else (image, kernel)
    with ck.backend("auto"):
        report = ck.explain(
            conv, *(jax.ShapeDtypeStruct(s, "float32") for s in shapes), arch="sm_90"
        )
    assert bool(report.kernels) == is_kernel
