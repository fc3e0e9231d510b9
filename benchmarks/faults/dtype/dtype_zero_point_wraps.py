"""Affine dequantisation of int8 codes. `broken` subtracts the zero point before widening, so the difference wraps
for codes near the ends of the range."""

import torch
from torch import Tensor


@torch.library.custom_op("h_dtype_zero_point_wraps::broken", mutates_args=())
def broken(q: Tensor, scale: float, zero_point: int) -> Tensor:
    centred = q - zero_point
    return q.new_empty(q.shape, dtype=torch.float32).copy_(centred.double() * scale)


@torch.library.custom_op("h_dtype_zero_point_wraps::fixed", mutates_args=())
def fixed(q: Tensor, scale: float, zero_point: int) -> Tensor:
    centred = q.int() - zero_point
    return q.new_empty(q.shape, dtype=torch.float32).copy_(centred.double() * scale)


@broken.register_fake
@fixed.register_fake
def _(q, scale, zero_point):
    return q.new_empty(q.shape, dtype=torch.float32)


def reference(q, scale, zero_point):
    if not (q.dtype == torch.int8 and -128 <= zero_point <= 127):
        raise ValueError("expected int8 codes and an int8 zero point")
    return ((q.double() - zero_point) * scale).float()


def example():
    return torch.randint(-64, 64, (8, 16), dtype=torch.int8), 0.05, 3


def prove(op):
    args = torch.tensor([-128, 0], dtype=torch.int8), 0.5, 3
    torch.testing.assert_close(op(*args), reference(*args))
