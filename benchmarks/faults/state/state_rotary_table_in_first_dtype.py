"""Rotary embedding with a cached table. `broken` stores the table in the dtype of the call that built it and leaves
that dtype out of the key, so a float32 call after a half-precision one of the same size gets half precision."""

import math

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, stored_dtype):
    last = {}

    @torch.library.custom_op(f"state_rotary_table_in_first_dtype::{name}", mutates_args=())
    def rotate(x: Tensor, base: float) -> Tensor:
        length, half = x.shape[-2], x.shape[-1] // 2
        if last.get("key") != (length, half, base):
            rate = (torch.arange(half, dtype=torch.float64) * (-math.log(base) / half)).exp()
            angle = torch.arange(length)[:, None] * rate
            last.update(key=(length, half, base), table=torch.stack([angle.cos(), angle.sin()]).to(stored_dtype(x)))
        acc = torch.promote_types(x.dtype, torch.float32)
        (cos, sin), (left, right) = last["table"].to(acc), x.to(acc).split(half, -1)
        return x.new_empty(x.shape).copy_(torch.cat([left * cos - right * sin, right * cos + left * sin], -1))

    rotate.register_fake(lambda x, base: x.new_empty(x.shape))
    return rotate


broken = _make("broken", lambda x: x.dtype)
fixed = _make("fixed", lambda x: torch.float64)


def reference(x, base):
    if x.dim() < 2 or x.shape[-1] == 0 or x.shape[-1] % 2 or not 1 <= base <= 1e7:
        raise ValueError("expected x (..., length, even width) and a base from 1 to 1e7")
    if not x.is_floating_point() or not (x.double().abs() <= 1e6).all():
        raise ValueError("expected floats of magnitude at most 1e6")
    half = x.shape[-1] // 2
    angle = torch.arange(x.shape[-2])[:, None] * base ** (-torch.arange(half, dtype=torch.float64) / half)
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


def example():
    return torch.randn(2, 10, 16), 10000.0


def prove(op):
    x = torch.ones(5, 4)
    op(x.bfloat16(), 100.0)
    torch.testing.assert_close(op(x, 100.0), reference(x, 100.0))
