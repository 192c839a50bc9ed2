"""Stands in for the compilers, where a test asks only what is planned."""

from ck_jax._rules import ahead, lowering


def take_code_from(code_object, monkeypatch):
    """Lowering calls `code_object(launch, arch)`, and compiles nothing ahead of that."""
    monkeypatch.setattr(lowering, "code_object", code_object)
    for module in (ahead, lowering):
        monkeypatch.setattr(module, "compile_all", lambda launches, arch: None)
