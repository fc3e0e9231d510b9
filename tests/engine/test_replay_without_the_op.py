"""A saved case passes once the op refuses it, but not where the op can run nothing at all."""

import pytest

OP = """
import os

def double(x):
    assert not os.environ.get("BROKEN"), "no device"
    assert not (os.environ.get("MENDED") and x.shape[-1] == 1), "too narrow"
    return 2 * x + (x.shape[-1] == 1)
"""
CHECK = """
import torch, opcheck, ops
opcheck.check(ops.double, (torch.randn(8),), reference=lambda x: 2 * x, checks=["dense"], max_examples=20)
"""


@pytest.mark.parametrize(("variable", "status"), [("MENDED", 0), ("BROKEN", 2)])
def test_a_refusal_in_a_replay(project, python, monkeypatch, variable, status):
    (project / "ops.py").write_text(OP)
    (project / "check.py").write_text(CHECK)
    assert "ConformanceError" in python("check.py").stderr
    monkeypatch.setenv(variable, "1")
    done = python("-m", "opcheck", "replay", ".opcheck")
    assert done.returncode == status, done.stdout + done.stderr
