"""RMS norm without a weight. `broken` squares in the input dtype and widens afterwards, so one float16
value of magnitude 256 or more makes the mean square infinite and the whole row zero."""

import torch
from torch import Tensor

SOURCE = "pytorch/pytorch#133085"


def _normalise(x, squares):
    return x.new_empty(x.shape).copy_(x.double() * (squares.mean(-1, keepdim=True) + 1e-4).rsqrt())


@torch.library.custom_op("a_square_overflow::broken", mutates_args=())
def broken(x: Tensor) -> Tensor:
    return _normalise(x, x.square().double())


@torch.library.custom_op("a_square_overflow::fixed", mutates_args=())
def fixed(x: Tensor) -> Tensor:
    return _normalise(x, x.double().square())


@broken.register_fake
@fixed.register_fake
def _(x):
    return x.new_empty(x.shape)


def reference(x):
    if x.dim() < 1 or not x.is_floating_point():
        raise ValueError("expected float rows")
    wide = x.double()
    return (wide / (wide.square().mean(-1, keepdim=True) + 1e-4).sqrt()).to(x.dtype)


def example():
    return (torch.randn(8, 16),)


def prove(op):
    x = torch.tensor([[300.0, 1.0, -2.0]], dtype=torch.float16)
    torch.testing.assert_close(op(x), reference(x))
