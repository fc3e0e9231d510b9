"""Under Triton's interpreter, an access outside a tensor is a finding even if it changes no value."""

import pytest

pytest.importorskip("triton")

KERNEL = """
import sys, torch, triton, triton.language as tl, opcheck

@triton.jit
def double(x, y, n, READ: tl.constexpr, ADD: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    values = tl.load(x + at, at < n + READ, 0.0)
    tl.atomic_add(y + at, tl.where(at < n, 2 * values, 0.0), at < n + ADD)

def op(x):
    y = torch.zeros(x.shape)
    double[(triton.cdiv(x.numel(), 64),)](x.contiguous(), y, x.numel(), *{})
    return y

options = dict(checks=["memory"], dtypes=[torch.float32], max_examples=20, raise_exception=False)
report = opcheck.check(op, (torch.randn(4, 16),), reference=lambda x: 2 * x, **options)
print(report, *(finding.script for finding in report.findings))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("surplus", "words"),
    [((0, 0), "PASSED"), ((1, 0), "reads past the end of x"), ((0, 1), "writes past the end of a tensor that it")],
)
def test_one_element_too_many(project, python, monkeypatch, surplus, words):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (project / "kernel.py").write_text(KERNEL.format(surplus))
    done = python("kernel.py")
    assert words in done.stdout, done.stdout + done.stderr
    if any(surplus):
        assert words in python(done.stdout.split()[-1]).stderr
