"""The data-parallel training example."""

import jax
import numpy as np
from support import custom_calls

from examples import train


def test_the_loss_falls_and_follows_plain_jax(capsys):
    with jax.default_matmul_precision("highest"):
        fused, plain = (train.train(block, 20) for block in (train.fused_block, train.plain_block))
        train.main(["--steps", "2"])
    np.testing.assert_allclose(fused, plain, rtol=1e-4)
    assert fused[-1] < 0.9 * fused[0]  # one device has a smaller batch than four, and learns less
    assert f"{fused[1]:.4f}" in capsys.readouterr().out


def test_a_block_is_three_kernels():
    rng = np.random.default_rng(0)
    block, (x, _) = train.initial_parameters(rng)["blocks"][0], train.batch(rng, 32)
    with jax.default_matmul_precision("highest"):
        assert len(custom_calls(train.fused_block, block, x)) == 3
