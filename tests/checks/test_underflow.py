import pytest
import torch

import opcheck
from tests.ops import training_ops as ops


def check(op, dtype, reference=ops.triple):
    x = torch.linspace(-2, 2, 32).view(4, 8).to(dtype)
    options = {"checks": ["underflow"], "dtypes": [dtype], "max_examples": 4}
    return opcheck.check(op, (x,), reference=reference, raise_exception=False, **options)


@pytest.mark.parametrize(
    ("op", "conditions"),
    [(ops.triple_with_a_float16_backward, 0), (ops.triple_with_a_float16_backward_under_autocast, 1)],
)
def test_a_step_in_float16_loses_a_tiny_gradient(op, conditions, holds_up):
    [finding] = check(op, torch.bfloat16).findings
    assert finding.kind == "underflow" and len(finding.conditions) == conditions
    holds_up(finding)


def test_rounding_is_no_underflow():
    assert check(ops.triple_with_a_bfloat16_backward, torch.float32).ok


def test_nor_is_what_float16_inputs_or_the_reference_lose():
    op = ops.triple_with_a_float16_backward
    for report in (check(op, torch.float16), check(op, torch.bfloat16, reference=lambda x: op(x.clone()))):
        assert not report.findings and report.runs[0].tallies["underflow"].skipped
