"""`python -m ck_jax`, and the measuring tools that it shares with the benchmarks."""
