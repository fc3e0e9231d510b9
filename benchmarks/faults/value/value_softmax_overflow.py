"""Softmax over the last dimension. `broken` exponentiates the raw logits, so a logit above about 88
overflows and a row of very negative logits divides zero by zero."""

import torch
from torch import Tensor

SOURCE = "pyg-team/pytorch_geometric#53"


def _widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


@torch.library.custom_op("a_softmax_overflow::broken", mutates_args=())
def broken(x: Tensor) -> Tensor:
    weights = _widen(x).exp()
    return x.new_empty(x.shape).copy_(weights / weights.sum(-1, keepdim=True))


@torch.library.custom_op("a_softmax_overflow::fixed", mutates_args=())
def fixed(x: Tensor) -> Tensor:
    weights = (x.double() - x.double().amax(-1, keepdim=True)).exp()
    return x.new_empty(x.shape).copy_(weights / weights.sum(-1, keepdim=True))


@broken.register_fake
@fixed.register_fake
def _(x):
    return x.new_empty(x.shape)


def reference(x):
    if x.dim() < 1 or x.shape[-1] == 0 or not x.is_floating_point():
        raise ValueError("expected non-empty float rows")
    return x.double().softmax(-1).to(x.dtype)


def example():
    return (torch.randn(8, 16),)


def prove(op):
    x = torch.tensor([[100.0, 99.0, 0.0]])
    torch.testing.assert_close(op(x), reference(x))
