"""`examples=`: what all of them show is kept, and what differs between them varies."""

import pytest
import torch

import opcheck


def check(op, first, *others, reference, **options):
    examples = [(each, {}) for each in others]
    options = {"checks": ["dense"], "max_examples": 20} | options
    return opcheck.check(op, first, examples=examples, reference=reference, raise_exception=False, **options)


def by_search(x, index):  # it is right only for sorted indices
    return x[index.sort().values]


def gather(x, index):
    return x[index]


def test_a_property_that_one_example_lacks_is_no_assumption():
    x, in_order, shuffled = torch.randn(9, 4), torch.tensor([1, 4, 7]), torch.tensor([8, 0, 3])
    alone = check(by_search, (x, in_order), (x, in_order + 1), reference=gather)
    assert alone.ok and "index being sorted" in [each.phrase for each in alone.assumptions]
    together = check(by_search, (x, in_order), (x, shuffled), reference=gather)
    assert [finding.scope for finding in together.findings] == ["example"]
    assert "index being sorted" not in [each.phrase for each in together.assumptions]


def test_each_example_runs_at_its_own_sizes_dtype_and_scalars():
    def op(x, by):
        return x * by + (x.shape == (3, 77, 5) and x.dtype == torch.float16 and by == 1.75)

    report = check(op, (torch.randn(4, 8), 2.0), (torch.randn(3, 77, 5).half(), 1.75), reference=torch.mul)
    assert len(report.runs) == 1 and [finding.args[0].shape for finding in report.findings] == [(3, 77, 5)]


def test_sizes_that_differ_in_one_example_come_apart():
    def attention(q, k):
        return (q @ k.mT).softmax(-1) @ k

    def op(q, k):
        return attention(q, k[..., : q.shape[-2], :])

    equal, longer = [(torch.randn(2, 6, 4), torch.randn(2, keys, 4)) for keys in (6, 9)]
    report = check(op, equal, longer, reference=attention)
    assert len(report.runs) == 1 and report.findings


def test_an_example_with_other_arguments_gets_a_search_of_its_own_and_a_cause_is_still_one_finding():
    def op(x, *biases):
        return 3 * x + sum(biases)

    x = torch.randn(4, 8)
    report = check(op, (x,), (x, torch.randn(8)), reference=lambda x, *biases: 2 * x + sum(biases))
    assert len(report.runs) == 2 and len(report.findings) == 1


@pytest.mark.parametrize("examples", [(torch.ones(2),), [(torch.ones(2),)], "x"])
def test_examples_in_another_form_get_an_error_that_shows_the_right_one(examples):
    with pytest.raises(opcheck.UsageError, match="args"):
        opcheck.check(torch.neg, (torch.ones(2),), examples=examples)
