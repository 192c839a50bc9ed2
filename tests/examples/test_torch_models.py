"""The benchmarks' PyTorch models are the Flax ones: they have the same loss and gradients."""

import functools

import jax
import numpy as np
import pytest
from support import f64

import ck_jax as ck
from benchmarks import torch_models
from benchmarks.flax_models.gpt2 import GPT2
from benchmarks.flax_models.vit import ViT
from benchmarks.suites import fuse
from ck_jax import bench

pytestmark = pytest.mark.hub

DEPTH = {"heads": 2, "layers": 2}


def vit():
    loss = functools.partial(torch_models.vit, **DEPTH)
    return fuse.classifier("ViT", ViT(32, **DEPTH, classes=5), 3, side=32, torch=loss)


def gpt2():
    model = functools.partial(GPT2, 32, **DEPTH, vocabulary=11)
    return fuse.language_model("GPT-2", model, 2, 9, functools.partial(torch_models.gpt2, **DEPTH))


@pytest.mark.parametrize("build", [vit, gpt2])
def test_the_loss_and_the_matrices_gradients_agree(build):
    import torch

    case = build()
    arrays = bench.compile_generator(case.inputs)(np.uint32(0))
    # Larger weights, or attention would be uniform whatever its queries.
    arrays = [8 * x if k < case.trained and x.ndim > 1 else x for k, x in enumerate(arrays)]
    with ck.backend("xla"):
        (loss, _), (*gradients, _) = jax.jit(case.plain[0])(*arrays)

    tensors = [torch.tensor(f64(x)).to(getattr(torch, x.dtype.name)) for x in arrays]
    parameters = [x.requires_grad_() for x in tensors[: case.trained]]
    theirs = case.torch(torch, *tensors)
    np.testing.assert_allclose(theirs.item(), loss, rtol=0.01)
    # Attention's biases are the only parameters with as many rows as there are heads.
    matrices = [p for p in parameters if p.ndim > 1 and p.shape != (2, 16)]
    for got, want in zip(torch.autograd.grad(theirs, matrices), gradients, strict=True):
        np.testing.assert_allclose(got.numpy(), want, atol=0.06 * np.abs(want).max())
