"""Rotary embedding over the two halves of each row. `broken` passes one pair of strides for both tables, so the
sine table is misread when it is laid out differently from the cosine table."""

import torch
from torch import Tensor


@torch.library.custom_op("h_layout_rope_shared_strides::broken", mutates_args=())
def broken(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    sin = sin.as_strided(sin.shape, cos.stride())
    a, b = x.double().tensor_split(2, -1)
    c, s = cos.double(), sin.double()
    return x.new_empty(x.shape).copy_(torch.cat([a * c - b * s, b * c + a * s], -1))


@torch.library.custom_op("h_layout_rope_shared_strides::fixed", mutates_args=())
def fixed(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    sin = sin.contiguous()
    a, b = x.double().tensor_split(2, -1)
    c, s = cos.double(), sin.double()
    return x.new_empty(x.shape).copy_(torch.cat([a * c - b * s, b * c + a * s], -1))


@broken.register_fake
@fixed.register_fake
def _(x, cos, sin):
    return x.new_empty(x.shape)


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(x, cos, sin):
    if not (x.dim() >= 2 and x.shape[-1] % 2 == 0 and _bounded(x, cos, sin)):
        raise ValueError("expected bounded float rows of even width")
    if not (cos.shape == sin.shape == (x.shape[-2], x.shape[-1] // 2)):
        raise ValueError("expected one table row for each position")
    a, b = x.double().tensor_split(2, -1)
    return (x.double() * cos.double().repeat(1, 2) + torch.cat([-b, a], -1) * sin.double().repeat(1, 2)).to(x.dtype)


def example():
    return torch.randn(2, 8, 16), torch.randn(8, 8).cos(), torch.randn(8, 8).sin()


def prove(op):
    args = torch.randn(4, 6), torch.randn(4, 3), torch.randn(3, 4).t()
    torch.testing.assert_close(op(*args), reference(*args))
