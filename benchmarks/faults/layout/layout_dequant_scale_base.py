"""Dequantises int8 rows with one scale each. `broken` takes the address of the scales from their storage, so a
slice of a fused scale vector is read from the start of that vector."""

import torch
from torch import Tensor


@torch.library.custom_op("h_layout_dequant_scale_base::broken", mutates_args=())
def broken(q: Tensor, scale: Tensor) -> Tensor:
    factor = scale.as_strided(scale.shape, scale.stride(), 0)
    return scale.new_empty(q.shape).copy_(q.double() * factor.double()[:, None])


@torch.library.custom_op("h_layout_dequant_scale_base::fixed", mutates_args=())
def fixed(q: Tensor, scale: Tensor) -> Tensor:
    factor = scale
    return scale.new_empty(q.shape).copy_(q.double() * factor.double()[:, None])


@broken.register_fake
@fixed.register_fake
def _(q, scale):
    return scale.new_empty(q.shape)


def reference(q, scale):
    if not (q.dim() == 2 and q.dtype == torch.int8):
        raise ValueError("expected an int8 matrix")
    if not (scale.shape == q.shape[:1] and scale.is_floating_point()):
        raise ValueError("expected one float scale for each row")
    return (q.double() * scale.double().unsqueeze(1)).to(scale.dtype)


def example():
    return torch.randint(-100, 100, (8, 16), dtype=torch.int8), torch.rand(8) + 0.1


def prove(op):
    args = torch.ones(2, 3, dtype=torch.int8), torch.arange(4.0)[2:]
    torch.testing.assert_close(op(*args), reference(*args))
