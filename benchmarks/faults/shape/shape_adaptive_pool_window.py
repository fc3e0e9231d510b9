"""Adaptive average pooling of each row. `broken` rounds the end of each window down, which drops a shared element
whenever the number of bins does not divide the length."""

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("h_shape_adaptive_pool_window::broken", mutates_args=())
def broken(x: Tensor, bins: int) -> Tensor:
    n, out = x.shape[-1], x.new_empty(*x.shape[:-1], bins)
    for i in range(bins):
        end = (i + 1) * n // bins
        out[..., i] = x[..., i * n // bins : end].double().mean(-1)
    return out


@torch.library.custom_op("h_shape_adaptive_pool_window::fixed", mutates_args=())
def fixed(x: Tensor, bins: int) -> Tensor:
    n, out = x.shape[-1], x.new_empty(*x.shape[:-1], bins)
    for i in range(bins):
        end = ((i + 1) * n + bins - 1) // bins
        out[..., i] = x[..., i * n // bins : end].double().mean(-1)
    return out


@broken.register_fake
@fixed.register_fake
def _(x, bins):
    return x.new_empty(*x.shape[:-1], bins)


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(x, bins):
    if not (x.dim() in (2, 3) and x.numel() and _bounded(x) and 0 < bins <= x.shape[-1]):
        raise ValueError("expected bounded rows to shorten")
    return F.adaptive_avg_pool1d(x.double(), bins).to(x.dtype)


def example():
    return torch.randn(2, 4, 32), 4


def prove(op):
    args = torch.arange(7.0)[None], 3
    torch.testing.assert_close(op(*args), reference(*args))
