"""Drop-in layers: `ck_jax.nn.nnx` for Flax and `ck_jax.nn.equinox`. Each imports its framework."""
