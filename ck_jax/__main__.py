"""`python -m ck_jax` checks the kernels on this machine; `python -m ck_jax tune` tunes them."""

import sys

from ck_jax._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
