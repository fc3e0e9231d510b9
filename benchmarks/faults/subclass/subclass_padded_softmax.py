"""Softmax through a wrapper that pads rows with zeros to a multiple of 8. `broken` runs the operator on the padded
payload and trims afterwards, so the padding takes a share of the probability."""

import torch
import torch.nn.functional as F
from torch import Tensor


class _PaddedBroken(torch.Tensor):
    def __new__(cls, plain):
        self = torch.Tensor._make_wrapper_subclass(cls, plain.shape, dtype=plain.dtype)
        self.payload, self.width = F.pad(plain, (0, -plain.shape[-1] % 8)), plain.shape[-1]
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        payload, width = args[0].payload, args[0].width
        return func(payload, *args[1:], **(kwargs or {}))[..., :width]


@torch.library.custom_op("h_subclass_padded_softmax::broken", mutates_args=())
def broken(x: Tensor) -> Tensor:
    return x.new_empty(x.shape).copy_(torch.softmax(_PaddedBroken(x.double()), -1))


class _PaddedFixed(torch.Tensor):
    def __new__(cls, plain):
        self = torch.Tensor._make_wrapper_subclass(cls, plain.shape, dtype=plain.dtype)
        self.payload, self.width = F.pad(plain, (0, -plain.shape[-1] % 8)), plain.shape[-1]
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        payload, width = args[0].payload, args[0].width
        return func(payload[..., :width], *args[1:], **(kwargs or {}))


@torch.library.custom_op("h_subclass_padded_softmax::fixed", mutates_args=())
def fixed(x: Tensor) -> Tensor:
    return x.new_empty(x.shape).copy_(torch.softmax(_PaddedFixed(x.double()), -1))


@broken.register_fake
@fixed.register_fake
def _(x):
    return x.new_empty(x.shape)


def reference(x):
    if not (x.dim() >= 1 and x.numel() and x.is_floating_point()):
        raise ValueError("expected non-empty float rows")
    return x.double().softmax(-1).to(x.dtype)


def example():
    return (torch.randn(4, 32),)


def prove(op):
    args = (torch.zeros(2, 5),)
    torch.testing.assert_close(op(*args), reference(*args))
