"""The exceptions that ck_jax defines."""


class UnsupportedError(NotImplementedError):
    """No kernel covers the call. The `auto` backend runs it in XLA instead of raising."""

    __module__ = "ck_jax"


class CompileError(RuntimeError):
    """A compiler failed on a kernel. The message ends with its log."""

    __module__ = "ck_jax"
