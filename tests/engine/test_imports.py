"""The package's imports have no cycle, and point from each layer only to those below it.

The benchmarks and examples import only what a user may.
"""

import ast
import graphlib
import re
from pathlib import Path

import ck_jax

LAYERS = ["_programs", "_plan", "_runtime", "_rules", "_engine", "_ops", "_recognize", "_fuse"]
ROOT = Path(ck_jax.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported(path):
    """The package's modules that a file imports anywhere, even only for type checking."""
    statements = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
    pairs = [(node.module, f"{node.module}.{a.name}") for node in statements for a in node.names]
    return {inner if inner in MODULES else outer for outer, inner in pairs} & MODULES.keys()


IMPORTS = {name: imported(path) for name, path in MODULES.items()}


def test_there_is_no_cycle():
    assert len([*graphlib.TopologicalSorter(IMPORTS).static_order()]) == len(MODULES)


def test_a_layer_imports_only_lower_ones():
    def height(module):
        return next((k for k, layer in enumerate(LAYERS) if f".{layer}" in module), -1)

    edges = [(user, used) for user in IMPORTS for used in IMPORTS[user]]
    assert [(user, used) for user, used in edges if -1 < height(user) < height(used)] == []


def test_the_benchmarks_and_examples_use_only_public_names():
    checkout = Path(__file__).parents[2]
    files = [*checkout.glob("benchmarks/**/*.py"), *checkout.glob("examples/*.py")]
    assert files
    assert [(file.name, name) for file in files for name in private_names(file.read_text())] == []


def private_names(source):
    """What a module imports from the package, or reads from it by name, that is not public."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
    return [name for name in names if re.match(r"(ck|ck_jax)(\.\w+)*\._[a-z]", name)]
