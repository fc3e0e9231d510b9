"""Arguments that go with others, buffers whose room follows no input, and inputs that must not require grad."""

import pytest
import torch

import opcheck


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check(op, *args, reference, **options):
    options = {"checks": ["dense"], "max_examples": 40, "dtypes": [torch.float32]} | options
    return opcheck.check(op, args, reference=reference, raise_exception=False, **options)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_table_that_only_the_op_reads_stays_with_what_it_is_made_from(is_wrong):
    def op(x, order, inverse):
        return x[inverse][:, : 32 if is_wrong else None]

    def reference(x, order, inverse):
        return x[order.argsort()]

    order = torch.randperm(12)
    report = check(op, torch.randn(12, 8), order, order.argsort(), reference=reference)
    assert len(report.findings) == is_wrong
    assert [each.phrase for each in report.assumptions] == ["inverse being made to go with the other arguments"]


def test_zeros_in_the_same_places_of_each_slice_are_meant():
    mask = torch.rand(6, 1, 10) < 0.5
    x = torch.randn(6, 4, 10) * mask
    report = check(lambda x: (x * mask).sum(-1), x, reference=lambda x: x.sum(-1))
    assert report.ok and [each.phrase for each in report.assumptions] == ["x being zero in certain places"]


def test_scattered_ones_are_not():
    mask = torch.rand(6, 4, 10) < 0.5
    assert check(lambda x: (x * mask).sum(-1), torch.randn(6, 4, 10) * mask, reference=lambda x: x.sum(-1)).findings


def test_an_output_buffer_keeps_its_room():
    def op(x, out):
        padded = -(-len(x) // 8) * 8
        out.fill_(0)[torch.arange(padded)] = torch.cat([2 * x, x.new_zeros(padded - len(x))])

    def reference(x, out):
        out.fill_(0)[: len(x)] = 2 * x

    report = check(op, torch.randn(21), torch.ones(70), reference=reference)
    assert report.ok and max(report.coverage.sizes["x_0"]) > 70


def test_the_other_gradients_are_checked_beside_an_input_that_must_not_require_one():
    def op(x, target):
        assert not target.requires_grad
        return x * target

    options = {"reference": torch.mul, "checks": ["grad"]}
    report = check(op, torch.randn(4, 8), torch.randn(4, 8), max_examples=12, **options)
    assert report.runs[0].tallies["grad"].passed >= 8 and not report.limits
    assert "the gradient of target, which the op refuses" in report.runs[0].left_out


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_table_of_heights_and_widths_gets_others_with_the_same_products(is_wrong):
    def top_rows(x, extents, swap=False):
        levels = x.split(extents.prod(1).tolist())
        shapes = extents.flip(1) if swap else extents
        return torch.stack([level.view(h, w, -1)[0].sum(0) for level, (h, w) in zip(levels, shapes.tolist())])

    example = torch.randn(80, 3), torch.tensor([[8, 8], [4, 4]])
    report = check(lambda x, extents: top_rows(x, extents, is_wrong), *example, reference=lambda x, e: top_rows(x, e))
    assert len(report.findings) == is_wrong
