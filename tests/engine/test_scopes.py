"""`scope=` says how far to search."""

import pytest
import torch

import opcheck

SCOPES = ["example", "values", "beyond", "extreme"]
FAULTS = {
    "example": lambda x: True,
    "values": lambda x: x.shape == (8, 16) and 100 < x.abs().max() < 1e4,
    "beyond": lambda x: x.shape[-1] == 33,
    "extreme": lambda x: x.isinf().any(),
}


@pytest.mark.parametrize("scope", SCOPES)
def test_a_fault_shows_in_its_own_scope_and_in_none_that_is_nearer(scope):
    def findings(searched):
        op = lambda x: 2 * x + FAULTS[scope](x)  # noqa: E731
        options = {"reference": lambda x: 2 * x, "checks": ["dense"], "raise_exception": False}
        report = opcheck.check(op, (torch.randn(8, 16),), scope=searched, folder=searched, **options)
        assert report.findings or report.ok
        return [finding.scope for finding in report.findings]

    assert findings(scope) == [scope]
    assert scope == "example" or not findings(SCOPES[SCOPES.index(scope) - 1])


def test_an_unknown_scope_names_the_right_ones():
    with pytest.raises(opcheck.UsageError, match="Did you mean 'extreme'"):
        opcheck.check(torch.neg, (torch.ones(2),), scope="extrem")


def test_a_fault_at_scale_prints_the_call_that_fails():
    def op(x):
        if x.shape[0] >= 2**16:
            raise RuntimeError("CUDA error: invalid configuration argument")
        return 2 * x

    options = {"checks": ["scale"], "max_examples": 4, "raise_exception": False}
    [finding] = opcheck.check(op, (torch.randn(8, 16),), **options).findings
    assert finding.scope == "extreme" and "x: float32[65536, 16]" in str(finding)
