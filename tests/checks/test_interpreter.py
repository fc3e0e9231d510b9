"""Under Triton's interpreter, a stray access is a finding though it changes no value, and a flaw of its own is none."""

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


BFLOAT16 = """
import torch, triton, triton.language as tl, opcheck

@triton.jit
def square(x, y, n):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    values = tl.load(x + at, at < n, 0.0)
    tl.store(y + at, values * values, at < n)

def op(x):
    if x.numel() <= {most_for_torch}:
        return x * x + {wrong} * (x.dtype == torch.bfloat16)
    square[(triton.cdiv(x.numel(), 64),)](x.contiguous(), y := x.new_empty(x.shape), x.numel())
    return y

example = (torch.randn(4, 16).{dtype}(),)
print(opcheck.check(op, example, reference=lambda x: x * x, checks=["dense"], max_examples=40, raise_exception=False))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("most_for_torch", "wrong", "dtype", "words"),
    [
        (64, 1, "float", "Fails when the dtype is bfloat16"),
        (64, 0, "float", "PASSED"),
        (0, 0, "float", "left out: bfloat16"),
        (0, 0, "bfloat16", "arithmetic in bfloat16, which Triton's interpreter lacks"),
    ],
)
def test_bfloat16_is_left_out_only_where_the_interpreter_would_compute_in_it(
    project, python, monkeypatch, most_for_torch, wrong, dtype, words
):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (project / "kernel.py").write_text(BFLOAT16.format(most_for_torch=most_for_torch, wrong=wrong, dtype=dtype))
    done = python("kernel.py")
    assert words in done.stdout + done.stderr
