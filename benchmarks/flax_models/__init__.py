"""Eight well-known models in ordinary Flax. They know nothing of ck_jax.

Each has float32 parameters and computes in bfloat16. Its default sizes are the published ones.
"""
