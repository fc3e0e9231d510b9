"""Geometric mean of positive rows, with one logarithm for each tile of 32. `broken` multiplies the tile out
directly, which leaves the range of float32 when a row is long and its values are far from 1."""

import math

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report
TILE = 32


def _direct(tile):
    return tile.abs().prod(-1, dtype=torch.promote_types(tile.dtype, torch.float32)).double().log()


def _by_exponent(tile):
    mantissa, exponent = tile.double().frexp()
    return mantissa.abs().prod(-1).log() + exponent.sum(-1).double() * math.log(2)


def _make(name, log_product):
    @torch.library.custom_op(f"value_tile_product_overflows::{name}", mutates_args=())
    def geometric_mean(x: Tensor) -> Tensor:
        rows = torch.atleast_1d(x)
        mean = sum(log_product(tile) for tile in rows.split(TILE, -1)) / rows.shape[-1]
        return x.new_empty(x.shape[:-1]).copy_(mean.exp().masked_fill((rows < 0).any(-1), torch.nan))

    geometric_mean.register_fake(lambda x: x.new_empty(x.shape[:-1]))
    return geometric_mean


broken = _make("broken", _direct)
fixed = _make("fixed", _by_exponent)


def reference(x):
    if not x.is_floating_point():
        raise ValueError("expected a float tensor")
    return x.double().log().mean(-1).exp().to(x.dtype)


def example():
    return (torch.rand(8, 16) + 0.5,)


def prove(op):
    x = torch.full((1, 32), 100.0)
    torch.testing.assert_close(op(x), reference(x))
