"""`python -m ck_jax`: the self-check (check.py), `report` and `tune`."""
