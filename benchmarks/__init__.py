"""Times ck_jax beside plain JAX and a copy, in one run: `python -m benchmarks --help`."""
