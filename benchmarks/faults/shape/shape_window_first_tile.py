"""Causal attention in which each query sees itself and `window` earlier keys, tiled with an online softmax. `broken`
rounds the number of earlier tiles down, so it misses keys when the window is no multiple of the tile."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = None
TILE = 8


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


def _check(q, k, v, window, dropout_p):
    _floats(q, k, v)
    _require(q.dim() == 3 and q.shape == k.shape == v.shape and q.numel() > 0, "expected equal (heads, length, width)")
    _require(window >= 0 and dropout_p == 0, "the window must not be negative, and dropout is not supported")


def _make(name, tiles_back):
    @torch.library.custom_op(f"exotic_shape_window_first_tile::{name}", mutates_args=())
    def attention(q: Tensor, k: Tensor, v: Tensor, window: int, dropout_p: float = 0.0) -> Tensor:
        _check(q, k, v, window, dropout_p)
        out, position = q.new_empty(q.shape), torch.arange(q.shape[1])
        for start in range(0, q.shape[1], TILE):
            rows = slice(start, start + TILE)
            query = _wide(q[:, rows]) * (math.log2(math.e) / math.sqrt(q.shape[2]))
            peak, total, acc = torch.full_like(query[..., :1], -torch.inf), 0, 0
            for first in range(start, max(start - tiles_back(window) * TILE, 0) - 1, -TILE):  # the diagonal comes first
                cols = slice(first, first + TILE)
                lag = position[rows, None] - position[cols]
                scores = (query @ _wide(k[:, cols]).mT).masked_fill((lag < 0) | (lag > window), -torch.inf)
                new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
                p, shrink, peak = (scores - new_peak).exp2(), (peak - new_peak).exp2(), new_peak
                total, acc = total * shrink + p.sum(-1, keepdim=True), acc * shrink + p @ _wide(v[:, cols])
            out[:, rows] = acc / total
        return out

    attention.register_fake(lambda q, k, v, window, dropout_p=0.0: q.new_empty(q.shape))
    return attention


broken = _make("broken", lambda window: window // TILE)
fixed = _make("fixed", lambda window: -(-window // TILE))


def reference(q, k, v, window, dropout_p=0.0):
    _check(q, k, v, window, dropout_p)
    _bounded(16, q, k, v)
    lag = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), (lag >= 0) & (lag <= window)).to(q.dtype)


def example():
    return torch.randn(2, 24, 8), torch.randn(2, 24, 8), torch.randn(2, 24, 8), 8, 0.0


def prove(op):
    args = *example()[:3], 5, 0.0
    torch.testing.assert_close(op(*args), reference(*args))
