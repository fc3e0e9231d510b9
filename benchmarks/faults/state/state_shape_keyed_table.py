"""Adds a sinusoid of the position, counted from `offset`, along the last dimension. `broken` caches the table
by length alone, so a later call with the same length and another offset gets the earlier table."""

import torch
from torch import Tensor

SOURCE = "lucidrains/rotary-embedding-torch#11"

_by_length = {}
_by_length_and_offset = {}


def _add_positions(x, offset, cache, key):
    if key not in cache:
        cache[key] = (torch.arange(x.shape[-1]) + offset).double().sin()
    return x.new_empty(x.shape).copy_(x.double() + cache[key])


@torch.library.custom_op("a_shape_keyed_table::broken", mutates_args=())
def broken(x: Tensor, offset: int) -> Tensor:
    return _add_positions(x, offset, _by_length, x.shape[-1])


@torch.library.custom_op("a_shape_keyed_table::fixed", mutates_args=())
def fixed(x: Tensor, offset: int) -> Tensor:
    return _add_positions(x, offset, _by_length_and_offset, (x.shape[-1], offset))


@broken.register_fake
@fixed.register_fake
def _(x, offset):
    return x.new_empty(x.shape)


def reference(x, offset):
    if x.dim() < 1 or not x.is_floating_point() or not 0 <= offset < 2**31:
        raise ValueError("expected float rows and a non-negative 32-bit offset")
    positions = torch.arange(offset, offset + x.shape[-1], dtype=torch.float64)
    return (x.double() + positions.sin()).to(x.dtype)


def example():
    return torch.randn(8, 16), 0


def prove(op):
    x = torch.zeros(2, 5)
    for offset in (0, 3):
        torch.testing.assert_close(op(x, offset), reference(x, offset))
