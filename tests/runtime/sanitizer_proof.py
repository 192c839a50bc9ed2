"""A sanitizer's report fails `make test-sanitized`, which alone runs this file."""

import re
import subprocess
import sys
from pathlib import Path


def test_each_planted_fault_fails_the_run_and_is_reported():
    """The options of this run reach the inner one in PYTEST_ADDOPTS."""
    faults = Path(__file__).with_name("planted_faults.py")
    command = [sys.executable, "-m", "pytest", "-n", "1", "-p", "no:cacheprovider", faults]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 1, done.stdout
    assert "3 failed, 1 passed" in done.stdout
    assert re.search(r"heap-buffer-overflow.*\nREAD of size 4", done.stdout)
    assert re.search(r"heap-buffer-overflow.*\nWRITE of size 4", done.stdout)
    assert "runtime error: signed integer overflow" in done.stdout
