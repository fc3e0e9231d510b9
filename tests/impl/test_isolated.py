"""Runs each file's cases whose names start with `isolated_` in a process of their own.

A process that had profiled a GPU, and then captured a kernel's first launch, went on to lose 32 bytes of heap with
every launch, torch's own too. A later `leak` check in that process blames its op.
"""

import subprocess
import sys
from pathlib import Path

import pytest

FILES = [path for path in sorted(Path(__file__).parent.glob("test_*.py")) if "\ndef isolated_" in path.read_text()]


@pytest.mark.gpu
@pytest.mark.parametrize("file", FILES, ids=lambda path: path.stem)
def test_isolated_cases(file):
    command = [sys.executable, "-m", "pytest", "-o", "python_functions=isolated_*", "--opcheck-require-gpu", file]
    child = subprocess.run(command, capture_output=True, text=True)
    assert child.returncode == pytest.ExitCode.OK, child.stdout + child.stderr
