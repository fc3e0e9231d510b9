"""Triton kernels on a GPU, where an illegal access spoils the whole process."""

import importlib
from pathlib import Path

import pytest
import torch

import opcheck

pytestmark = pytest.mark.gpu


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    ops = importlib.import_module("triton_ops")

    def run(name):
        example = (torch.randn(8, 32, device="cuda"),)
        return opcheck.check(getattr(ops, name), example, reference=lambda x: x * 2, raise_exception=False)

    return run


def test_the_right_kernel_passes(check):
    report = check("right")
    assert report.ok, report
    assert "ran in this process" not in str(report)


def test_ignored_strides_are_found_and_shrunk(check, standalone):
    (finding,) = check("ignores_strides").findings
    assert (finding.check, finding.args[0].shape, finding.args[0].device.type) == ("layout", (2, 2), "cuda")
    assert "AssertionError" in standalone(finding.script).stderr


def test_an_illegal_access_is_found_and_shrunk_and_the_run_goes_on(check):
    report = check("reads_far_away")
    (finding,) = report.findings
    assert (finding.kind, finding.args[0].shape) == ("device error", (2, 65))
    assert report.runs[0].tallies["dense"].passed > 50
    assert torch.ones(1, device="cuda").item() == 1
