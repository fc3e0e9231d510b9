"""Ops that are wrong on their own example, in places where the comparison must be lenient or cannot look."""

import pytest
import torch
from torch import nn

import opcheck

FP8 = torch.float8_e4m3fn


def check(op, reference, *example, **options):
    options = {"checks": ["dense"], "max_examples": 4, "dtypes": [example[0].dtype]} | options
    return opcheck.check(op, example, reference=reference, raise_exception=False, **options)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def scaled(x, largest):
    return x.float() / x.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) * largest


def to_float8(x, largest=448):
    return scaled(x, 448).clamp(-largest, largest).to(FP8)


def to_int8(x):
    return scaled(x, 127).round().to(torch.int8)


def flips_large_codes(x):
    codes = to_int8(x)
    return torch.where((codes > 64) & (codes < 120), -codes, codes)


def flushes_small_probabilities(x):
    return torch.threshold(x.softmax(-1), 5e-6, 0)


WRONG = {
    "float8 that ends at 240": (lambda x: to_float8(x, 240), to_float8, normal(8, 64)),
    "large codes in int8": (flips_large_codes, to_int8, normal(8, 128, dtype=torch.bfloat16)),
    "a mask of the lowest float": (
        lambda x: x.masked_fill(x > 0, 0),
        lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min),
        normal(8, 16),
    ),
    "small reciprocals": (lambda x: -1 / x, lambda x: 1 / x, normal(8, 16).abs() + 1000),
    "a long softmax": (flushes_small_probabilities, lambda x: x.softmax(-1), normal(2, 16_000)),
    "a shared key": (lambda x: {"dk": 2 * x, "dv": 3 * x}, lambda x: {"dq": 2 * x, "dk": 3 * x}, normal(8, 16)),
}


@pytest.mark.parametrize(("op", "reference", "x"), WRONG.values(), ids=WRONG)
def test_it_fails_on_its_example(op, reference, x):
    assert check(op, reference, x, max_examples=1).findings


def by_reciprocal(x, largest):
    return x.float() * (largest / x.float().abs().amax(-1, keepdim=True).clamp(min=1e-6))


def by_exp2(x):
    powers = torch.exp2(x * 1.4426950408889634 - x.amax(-1, keepdim=True) * 1.4426950408889634)
    return powers * powers.sum(-1, keepdim=True).reciprocal()


def with_a_zero_point(x, rounded):
    scale = (x.float().amax(-1, keepdim=True) - (low := x.float().amin(-1, keepdim=True))).clamp(min=1e-6) / 15
    return (rounded(x.float(), scale) + rounded(-low, scale)).clamp(0, 15).to(torch.uint8)


RIGHT = {
    "float8": (lambda x: by_reciprocal(x, 448).clamp(-448, 448).to(FP8), to_float8, normal(8, 64)),
    "int8": (lambda x: by_reciprocal(x, 127).round().to(torch.int8), to_int8, normal(8, 128, dtype=torch.bfloat16)),
    "a long softmax": (by_exp2, lambda x: x.softmax(-1), normal(2, 16_000) * 2),
    "an infinity for the lowest float": (
        lambda x: x.masked_fill(x > 0, -torch.inf),
        lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min),
        normal(8, 16),
    ),
    "two ties at once": (
        lambda x: with_a_zero_point(x, lambda a, b: (a / b + 0.4999).floor()),
        lambda x: with_a_zero_point(x, lambda a, b: (a / b).round()),
        torch.tensor([[0.03, 0.01, -0.03]], dtype=torch.bfloat16),
    ),
}


@pytest.mark.parametrize(("op", "reference", "x"), RIGHT.values(), ids=RIGHT)
def test_a_kernels_own_way_passes(op, reference, x):
    assert (report := check(op, reference, x, values=["normal"], max_examples=20)).ok, report


def test_a_detached_result_is_a_limit_and_under_strict_a_finding(standalone):
    arguments = lambda x: (2 * x, (3 * x).detach()), lambda x: (2 * x, 3 * x), normal(4, 8)
    report = check(*arguments, checks=["grad"])
    assert report.ok and "no gradient flows back from output[1]" in report.limits[0].message
    [finding] = check(*arguments, checks=["grad"], strict=True).findings
    assert "AssertionError" in standalone(finding.script).stderr


class Detached(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.detach(), self.bias.detach())


def test_parameters_that_get_no_gradient_are_a_limit():
    op, reference = Detached(8, 4), nn.Linear(8, 4)
    reference.load_state_dict(op.state_dict())
    assert "gives its parameters no gradient" in str(check(op, reference, normal(4, 8), checks=["grad"]).limits)


class Shifts(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.shifts = nn.ParameterDict({name: torch.zeros(8) for name in names})

    def forward(self, x):
        return x + sum(self.shifts.values())


def test_what_is_not_compared_is_named_in_the_last_line():
    report = check(Shifts("a", "b"), Shifts("c", "d"), normal(4, 8), checks=["dense", "grad"])
    assert report.ok and str(report).endswith("left out: the gradient of the parameter shifts.a and 1 more")


def test_an_op_that_works_in_place_gets_no_false_remark():
    report = check(lambda x: x.mul_(2), lambda x: x.add_(x), normal(4, 8), max_examples=30)
    assert report.ok and not report.runs[0].notes


def test_a_product_need_not_run_in_place():
    def op(x, w, out):
        out.zero_().addmm_(x, w)

    def reference(x, w, out):
        out.copy_(x @ w)

    report = check(op, reference, normal(6, 8), normal(8, 8), torch.zeros(6, 8), checks=["schema"], max_examples=20)
    assert report.ok, report
