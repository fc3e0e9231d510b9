"""Merges the log-sum-exp of two attention partials. `broken` subtracts the larger one unguarded, which is NaN when
both partials saw no keys and are minus infinity."""

import torch
from torch import Tensor


@torch.library.custom_op("h_value_merge_empty_partials::broken", mutates_args=())
def broken(a: Tensor, b: Tensor) -> Tensor:
    top = torch.maximum(a, b).double()

    return a.new_empty(a.shape).copy_(top + ((a.double() - top).exp() + (b.double() - top).exp()).log())


@torch.library.custom_op("h_value_merge_empty_partials::fixed", mutates_args=())
def fixed(a: Tensor, b: Tensor) -> Tensor:
    top = torch.maximum(a, b).double()
    top = top.masked_fill(top == -torch.inf, 0)
    return a.new_empty(a.shape).copy_(top + ((a.double() - top).exp() + (b.double() - top).exp()).log())


@broken.register_fake
@fixed.register_fake
def _(a, b):
    return a.new_empty(a.shape)


def reference(a, b):
    if not (a.shape == b.shape and a.dtype == b.dtype and a.is_floating_point()):
        raise ValueError("expected floats of one shape and dtype")
    if not ((a < torch.inf).all() and (b < torch.inf).all()):
        raise ValueError("expected finite values or minus infinity")
    return torch.logaddexp(a.double(), b.double()).to(a.dtype)


def example():
    return torch.randn(4, 16), torch.randn(4, 16)


def prove(op):
    args = torch.tensor([0.0, -torch.inf]), torch.tensor([1.0, -torch.inf])
    torch.testing.assert_close(op(*args), reference(*args))
