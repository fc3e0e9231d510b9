import pytest
import torch

import opcheck
from tests.ops import training_ops as ops


def check(op, *args, reference, **options):
    options = {"checks": ["seed"], "max_examples": 20, "dtypes": [torch.float32]} | options
    x = torch.linspace(1, 2, 64).view(4, 16)
    return opcheck.check(op, (x, *args), reference=reference, raise_exception=False, **options)


def test_zero_is_a_seed_too(holds_up):
    [finding] = check(ops.noisy_but_unseeded_at_zero, 5, reference=ops.noisy).findings
    assert finding.conditions == ("the seed is 0",)
    holds_up(finding)


def test_a_generator_is_used_in_every_dtype(holds_up):
    options = {"reference": ops.drawn_from, "dtypes": [torch.float32, torch.bfloat16]}
    [finding] = check(ops.drawn_from_another_in_half, torch.Generator(), **options).findings
    assert finding.conditions == ("the dtype is bfloat16",)
    holds_up(finding)


def test_checkpointing_must_get_the_same_draws_again(holds_up):
    [finding] = check(ops.dropout_with_its_own_counter, reference=ops.dropout).findings
    assert "activation checkpointing" in finding.message
    holds_up(finding)


@pytest.mark.parametrize(
    ("op", "args", "reference"), [(ops.noisy_otherwise, [5], ops.noisy), (lambda x: ops.dropout(x), [], ops.dropout)]
)
def test_right_ones(op, args, reference):
    report = check(op, *args, reference=reference)
    assert not report.findings and report.runs[0].tallies["seed"].passed


def test_a_backward_keeps_the_seed_of_its_own_forward(holds_up):
    op = ops.dropout_whose_backward_takes_the_latest_seed
    [finding] = check(op, reference=ops.dropout, checks=["grad"], max_examples=4).findings
    assert finding.conditions == ("another forward runs before the backward",)
    holds_up(finding)
