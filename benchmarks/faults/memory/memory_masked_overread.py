"""Row sum that loads whole vectors of 8. `broken` cancels the lanes past the end of a row by multiplying them
by zero, so it is wrong only when the width is not a multiple of 8 and NaN or infinity lies just beyond a row."""

import torch
from torch import Tensor

SOURCE = "sgl-project/sglang#39288"
VECTOR = 8


def _load(x):
    buffer = x.new_empty(0).set_(x.untyped_storage())
    rows, width = x.shape
    col = torch.arange(width + -width % VECTOR)
    address = x.storage_offset() + torch.arange(rows)[:, None] * x.stride(0) + col * x.stride(1)
    return buffer[address.clamp(max=len(buffer) - 1)].double(), col < width


@torch.library.custom_op("a_masked_overread::broken", mutates_args=())
def broken(x: Tensor) -> Tensor:
    values, in_row = _load(x)
    return (values * in_row).sum(1).to(x.dtype)


@torch.library.custom_op("a_masked_overread::fixed", mutates_args=())
def fixed(x: Tensor) -> Tensor:
    values, in_row = _load(x)
    return torch.where(in_row, values, 0.0).sum(1).to(x.dtype)


@broken.register_fake
@fixed.register_fake
def _(x):
    return x.new_empty(x.shape[0])


def reference(x):
    if x.dim() != 2 or not x.is_floating_point() or not x.isfinite().all():
        raise ValueError("expected a matrix of finite floats")
    if (x.double().abs() > 1e6).any():
        raise ValueError("magnitudes above 1e6 make the sum depend on its order")
    return x.double().sum(1).to(x.dtype)


def example():
    return (torch.randn(8, 16),)


def prove(op):
    x = torch.full((2, 8), torch.nan)[:, :5].fill_(1.0)
    torch.testing.assert_close(op(x), reference(x))
