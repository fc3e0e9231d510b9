"""Variance and mean along a dimension in one pass over tiles. `broken` subtracts the squared mean from the mean square
in float32, which loses the variance of data that lie far from zero; `fixed` merges centred sums."""

import torch
from torch import Tensor

SOURCE = None
TILE = 16


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _wide(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def _check(x, dim, correction):
    _floats(x)
    _require(-x.dim() <= dim < x.dim() and x.numel() > 0, "dim out of range, or empty input")
    _require(0 <= correction < x.shape[dim], "too few samples")


def _raw_moments(rows):
    tiles, n = _wide(rows).split(TILE, -1), rows.shape[-1]
    mean = sum(tile.sum(-1) for tile in tiles) / n
    return (sum(tile.square().sum(-1) for tile in tiles) - n * mean.square()).clamp(min=0), mean


def _merged_moments(rows):
    count = mean = spread = 0
    for tile in rows.double().split(TILE, -1):
        n, centre = tile.shape[-1], tile.mean(-1)
        gap = centre - mean
        spread = spread + (tile - centre[..., None]).square().sum(-1) + gap.square() * count * n / (count + n)
        mean, count = mean + gap * n / (count + n), count + n
    return spread, mean


def _make(name, moments):
    @torch.library.custom_op(f"exotic_value_variance_cancels::{name}", mutates_args=())
    def var_mean(x: Tensor, dim: int, *, correction: int = 1) -> tuple[Tensor, Tensor]:
        _check(x, dim, correction)
        spread, mean = moments(x.movedim(dim, -1))
        return (spread / (x.shape[dim] - correction)).to(x.dtype).contiguous(), mean.to(x.dtype).contiguous()

    @var_mean.register_fake
    def _(x, dim, *, correction=1):
        shape = x.movedim(dim, -1).shape[:-1]
        return x.new_empty(shape), x.new_empty(shape)

    return var_mean


broken, fixed = _make("broken", _raw_moments), _make("fixed", _merged_moments)


def reference(x, dim, *, correction=1):
    _check(x, dim, correction)
    _bounded(1e6, x)
    return tuple(t.to(x.dtype) for t in torch.var_mean(x.double(), dim, correction=correction))


def example():
    return torch.randn(5, 40), 1


def prove(op):
    x = 1e4 + torch.tensor([[0.25, -0.5, 1.0, 0.0]])
    torch.testing.assert_close(op(x, 1), reference(x, 1))
