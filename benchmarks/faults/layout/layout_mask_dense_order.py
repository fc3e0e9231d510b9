"""Fills masked scores with a constant. `broken` walks scores and mask in memory order whenever both are dense,
without checking that the two orders agree."""

import torch
from torch import Tensor


def _dense(t):
    return t.is_contiguous() or (t.dim() >= 2 and t.mT.is_contiguous())


@torch.library.custom_op("h_layout_mask_dense_order::broken", mutates_args=())
def broken(scores: Tensor, mask: Tensor, fill: float) -> Tensor:
    if _dense(mask) and _dense(scores):
        mask = mask.as_strided(scores.shape, scores.stride())
    return scores.new_empty(scores.shape).copy_(scores).masked_fill_(mask, fill)


@torch.library.custom_op("h_layout_mask_dense_order::fixed", mutates_args=())
def fixed(scores: Tensor, mask: Tensor, fill: float) -> Tensor:
    if _dense(mask) and _dense(scores) and mask.stride() == scores.stride():
        mask = mask.as_strided(scores.shape, scores.stride())
    return scores.new_empty(scores.shape).copy_(scores).masked_fill_(mask, fill)


@broken.register_fake
@fixed.register_fake
def _(scores, mask, fill):
    return scores.new_empty(scores.shape)


def reference(scores, mask, fill):
    if not (scores.is_floating_point() and mask.dtype == torch.bool and mask.shape == scores.shape):
        raise ValueError("expected a bool for each score")
    return scores.masked_fill(mask, fill)


def example():
    return torch.randn(2, 8, 16), torch.rand(2, 8, 16) < 0.3, -100.0


def prove(op):
    args = torch.randn(4, 4), torch.ones(4, 4, dtype=torch.bool).tril().t(), -1.0
    torch.testing.assert_close(op(*args), reference(*args))
