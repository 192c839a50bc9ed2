"""Prints how many threads XLA started, and a digest of every op's results on them."""

import hashlib
import os
import sys

import jax
import numpy as np

import ck_jax as ck

# XLA's pool has a thread for each core or each device, whichever are more.
threads = int(sys.argv[1])
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
jax.config.update("jax_num_cpu_devices", threads)


def results(x, gamma, image, weights):
    y, pull_back = jax.vjp(ck.layer_norm, x, gamma, gamma)
    folded = ck.column_to_image(ck.image_to_column(image, (3, 3)), image.shape[1:3], (3, 3))
    return y, *pull_back(y), ck.group_norm(image, 4), folded, ck.gemm(x[:4], weights)


random = np.random.default_rng(0)
shapes = [(2000, 300), (300,), (2, 96, 96, 24), (300, 4000)]
with ck.backend("kernel"):
    arrays = jax.jit(results)(*(random.standard_normal(s, np.float32) for s in shapes))
digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays))
print(len(os.listdir("/proc/self/task")), digest.hexdigest())
