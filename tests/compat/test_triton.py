"""Triton kernels on a GPU, where an illegal access spoils the whole process."""

import importlib
from pathlib import Path

import pytest
import torch

import opcheck

pytestmark = pytest.mark.gpu


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "ops")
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


SCRIPT = """
import torch, triton, triton.language as tl, opcheck

FACTOR = tl.constexpr(2)

@triton.jit
def scaled(values):
    return values * FACTOR

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])
@triton.heuristics({"ONE_BLOCK": lambda args: args["count"] <= 64})
@triton.jit(do_not_specialize=["count"])
def kernel(source, target, count, BLOCK: tl.constexpr, ONE_BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK) + (0 if ONE_BLOCK else tl.program_id(0).to(tl.int64) * BLOCK)
    tl.store(target + places, scaled(tl.load(source + places, mask=places < count)), mask=places < count)

def op(x):
    out = x.new_empty(x.shape)
    if x.numel():
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.contiguous(), out, x.numel())
    return out

example = torch.randn(8, 32, device="cuda")
op(example)
print(opcheck.check(op, (example,), reference=lambda x: x * 2, dtypes=[torch.float32], max_examples=20))
"""


def test_an_autotuned_kernel_that_a_script_has_already_run_reaches_a_worker(project, cold_python):
    (project / "script.py").write_text(SCRIPT)
    done = cold_python("script.py")
    assert "PASSED" in done.stdout and "ran in this process" not in done.stdout, done.stdout + done.stderr
