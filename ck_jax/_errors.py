"""The exceptions that ck_jax defines."""


class UnsupportedError(NotImplementedError):
    """No kernel covers the call. The `auto` backend runs it in XLA instead of raising."""

    __module__ = "ck_jax"
