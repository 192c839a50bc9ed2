"""Flax and Equinox are optional."""

import subprocess
import sys

SCRIPT = """
import importlib, sys

class Hide:
    def find_spec(self, name, *_):
        if name in ("flax", "equinox"):
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Hide())
import ck_jax.nn
for name in ("nnx", "equinox"):
    try:
        importlib.import_module(f"ck_jax.nn.{name}")
    except ImportError as error:
        print(error)
"""


def test_only_its_layers_need_a_framework_and_they_say_how_to_get_it():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pip install flax" in done.stdout
    assert "pip install equinox" in done.stdout
