"""Runs a function once the program has imported a module, without importing it ourselves."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _Finder(name, action))


@dataclass(frozen=True)
class _Finder:
    """Finds one module as Python would, and has its loader call `action` at the end."""

    name: str
    action: Callable[[ModuleType], None]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == self.name else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self.name:  # a zip file's modules share their loader
                self.action(module)

        spec.loader.exec_module = execute_and_act
        return spec
