"""Soft-caps logits into a new row-major tensor. The fake of `broken` uses empty_like, which promises the strides of
a permuted input."""

import torch
from torch import Tensor


@torch.library.custom_op("h_fake_softcap_input_strides::broken", mutates_args=())
def broken(x: Tensor, cap: float) -> Tensor:
    return x.new_empty(x.shape).copy_((x.double() / cap).tanh() * cap)


@broken.register_fake
def _(x, cap):
    return torch.empty_like(x)


@torch.library.custom_op("h_fake_softcap_input_strides::fixed", mutates_args=())
def fixed(x: Tensor, cap: float) -> Tensor:
    return x.new_empty(x.shape).copy_((x.double() / cap).tanh() * cap)


@fixed.register_fake
def _(x, cap):
    return x.new_empty(x.shape)


def reference(x, cap):
    if not (x.is_floating_point() and 1e-3 <= cap <= 1e4):
        raise ValueError("expected floats and a moderate positive cap")
    return (cap * torch.tanh(x.double() / cap)).to(x.dtype)


def example():
    return torch.randn(2, 8, 16), 30.0


def prove(op):
    x = torch.randn(3, 5).t()
    with torch._subclasses.FakeTensorMode() as mode:
        promised = op(mode.from_tensor(x), 30.0).stride()
    assert promised == op(x, 30.0).stride()
