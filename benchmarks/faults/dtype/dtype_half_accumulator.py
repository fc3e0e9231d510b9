"""Row mean with eight running sums. `broken` keeps the sums in the input dtype, so on a long half-precision
row they grow until each further addend is rounded away."""

import torch
from torch import Tensor

SOURCE = "pytorch/executorch#20090"
LANES = 8


def _mean(x, accumulator):
    sums = x.new_zeros((*x.shape[:-1], LANES), dtype=accumulator)
    for chunk in x.split(LANES, dim=-1):
        sums[..., : chunk.shape[-1]] += chunk
    return x.new_empty(x.shape[:-1]).copy_(sums.double().sum(-1) / x.shape[-1])


@torch.library.custom_op("a_half_accumulator::broken", mutates_args=())
def broken(x: Tensor) -> Tensor:
    return _mean(x, x.dtype)


@torch.library.custom_op("a_half_accumulator::fixed", mutates_args=())
def fixed(x: Tensor) -> Tensor:
    return _mean(x, torch.float64)


@broken.register_fake
@fixed.register_fake
def _(x):
    return x.new_empty(x.shape[:-1])


def reference(x):
    if x.dim() < 1 or x.shape[-1] == 0 or not x.is_floating_point():
        raise ValueError("expected non-empty float rows")
    if (x.double().abs() > 1e6).any():
        raise ValueError("magnitudes above 1e6 make the sum depend on its order")
    return x.double().mean(-1).to(x.dtype)


def example():
    return (torch.randn(8, 64),)


def prove(op):
    x = torch.ones(1, 4096, dtype=torch.bfloat16)
    torch.testing.assert_close(op(x), reference(x))
