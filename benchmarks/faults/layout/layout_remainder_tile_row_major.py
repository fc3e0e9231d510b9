"""Matrix product in tiles of 128 along the reduction. The remainder after the full tiles has its own loader, and
in `broken` that one reads a dense weight as row-major even when it is transposed."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report
TILE = 128


def _rows(w, start, end):
    return w[start:end] if w.dim() == 1 else w[..., start:end, :]


def _dense_remainder(w, start, end):
    if start and w.dim() == 2 and w.t().is_contiguous():
        w = w.as_strided(w.shape, (w.shape[1], 1))
    return _rows(w, start, end)


def _make(name, remainder):
    @torch.library.custom_op(f"layout_remainder_tile_row_major::{name}", mutates_args=())
    def product(x: Tensor, w: Tensor) -> Tensor:
        acc = torch.promote_types(x.dtype, torch.float64 if x.is_floating_point() else x.dtype)
        full = x.shape[-1] // TILE * TILE
        total = x[..., full:].to(acc) @ remainder(w, full, x.shape[-1]).to(acc)
        for start in range(0, full, TILE):
            total += x[..., start : start + TILE].to(acc) @ _rows(w, start, start + TILE).to(acc)
        return x.new_empty(total.shape).copy_(total)

    product.register_fake(lambda x, w: x.new_empty((x @ w).shape))
    return product


broken = _make("broken", _dense_remainder)
fixed = _make("fixed", _rows)


def reference(x, w):
    return x @ w


def example():
    return torch.randn(8, 64), torch.randn(64, 16)


def prove(op):
    args = torch.ones(2, 130), torch.arange(390.0).view(3, 130).t()
    torch.testing.assert_close(op(*args), reference(*args))
