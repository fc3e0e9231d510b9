"""Matrix-vector product, reduced in tiles of 128 columns. `broken` counts tiles by floor division with a
minimum of one, so it drops the tail only when a row is longer than a tile and not a multiple of it."""

import torch
from torch import Tensor

SOURCE = "1bit-MONSTER/1bit-MONSTER#301"
TILE = 128


def _gemv(a, v, tiles):
    total = a.new_zeros(a.shape[:-1], dtype=torch.float64)
    for tile in range(tiles):
        cols = slice(tile * TILE, (tile + 1) * TILE)
        total += (a[..., cols].double() * v[cols].double()).sum(-1)
    return a.new_empty(a.shape[:-1]).copy_(total)


@torch.library.custom_op("a_tile_tail::broken", mutates_args=())
def broken(a: Tensor, v: Tensor) -> Tensor:
    return _gemv(a, v, max(1, len(v) // TILE))


@torch.library.custom_op("a_tile_tail::fixed", mutates_args=())
def fixed(a: Tensor, v: Tensor) -> Tensor:
    return _gemv(a, v, (len(v) + TILE - 1) // TILE)


@broken.register_fake
@fixed.register_fake
def _(a, v):
    return a.new_empty(a.shape[:-1])


def reference(a, v):
    if a.dim() < 2 or v.shape != a.shape[-1:] or a.dtype != v.dtype or not a.is_floating_point():
        raise ValueError("expected a float matrix and a vector as long as its rows")
    if (a.double().abs() > 1e6).any() or (v.double().abs() > 1e6).any():
        raise ValueError("magnitudes above 1e6 make the sum depend on its order")
    return (a.double() * v.double()).sum(-1).to(a.dtype)


def example():
    return torch.randn(8, 64), torch.randn(64)


def prove(op):
    a, v = torch.ones(2, 130), torch.ones(130)
    torch.testing.assert_close(op(a, v), reference(a, v))
