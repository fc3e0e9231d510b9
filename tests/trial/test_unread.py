"""What the reference does not read may hold NaN."""

import torch

import opcheck
from opcheck.trial.trial import Trial
from opcheck.trial.unread import with_nan_where_unread


def sliced(cache, lengths):
    return torch.stack([rows[:length].sum(0) for rows, length in zip(cache, lengths.tolist())])


def is_live(cache, lengths):
    return (torch.arange(cache.shape[1]) < lengths[:, None])[..., None]


def multiplied(cache, lengths):
    return (cache * is_live(cache, lengths)).sum(1)


def masked(cache, lengths):
    return cache.where(is_live(cache, lengths), 0).sum(1)


def rectified(cache, lengths):
    return cache.where(cache > 0, 0).sum(1)


def check(op, reference):
    example = torch.randn(4, 16, 8), torch.tensor([16, 3, 9, 16])
    return opcheck.check(op, example, reference=reference, checks=["dense"], max_examples=4, raise_exception=False)


def test_a_kernel_that_multiplies_the_slots_past_a_length_by_zero_fails():
    [finding] = check(multiplied, sliced).findings
    assert "cache holds NaN" in finding.conditions


def test_a_kernel_that_masks_them_passes_and_so_does_one_whose_reference_multiplies_too():
    assert check(masked, sliced).ok and check(multiplied, multiplied).ok


def nans_in_the_example(reference):
    spec = check(reference, reference).spec
    call = with_nan_where_unread(Trial(spec, spec.example, "cpu"))
    return int(call.tensors["cache"].tensor().isnan().sum())


def test_values_that_only_have_no_gradient_are_read():
    assert nans_in_the_example(sliced) == (13 + 7) * 8
    assert nans_in_the_example(rectified) == 0
