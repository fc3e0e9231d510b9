"""Scales each row into [-1, 1] ahead of quantisation and returns the scales too. `broken` divides by the largest
magnitude unguarded, so an all-zero padding row becomes NaN."""

import torch
from torch import Tensor


@torch.library.custom_op("h_value_absmax_zero_row::broken", mutates_args=())
def broken(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1)
    divisor = scale.double().unsqueeze(-1)
    return x.new_empty(x.shape).copy_(x.double() / divisor), x.new_empty(x.shape[:-1]).copy_(scale)


@torch.library.custom_op("h_value_absmax_zero_row::fixed", mutates_args=())
def fixed(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1)
    divisor = scale.masked_fill(scale == 0, 1).double().unsqueeze(-1)
    return x.new_empty(x.shape).copy_(x.double() / divisor), x.new_empty(x.shape[:-1]).copy_(scale)


@broken.register_fake
@fixed.register_fake
def _(x):
    return x.new_empty(x.shape), x.new_empty(x.shape[:-1])


def reference(x):
    if not (x.dim() >= 1 and x.shape[-1] and x.is_floating_point() and x.isfinite().all()):
        raise ValueError("expected finite non-empty rows")
    scale = x.double().abs().amax(-1, keepdim=True)
    return (x.double() / torch.where(scale > 0, scale, 1.0)).to(x.dtype), scale.squeeze(-1).to(x.dtype)


def example():
    return (torch.randn(8, 32),)


def prove(op):
    args = (torch.tensor([[1.0, 2.0], [0.0, 0.0]]),)
    torch.testing.assert_close(op(*args), reference(*args))
