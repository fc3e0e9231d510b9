"""Sums each position with the window - 1 before it, through a cached band matrix that serves all shorter lengths.
`broken` cuts a shorter one from the last rows but the first columns, so a short call after a long one is shifted."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, corner):
    last = {}

    @torch.library.custom_op(f"state_band_mask_only_grows::{name}", mutates_args=())
    def moving_sum(x: Tensor, window: int) -> Tensor:
        length, acc = x.shape[-1], torch.promote_types(x.dtype, torch.float32)
        if last.get("window") != window or len(last["band"]) < length:
            last.update(window=window, band=torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window))
        return x.new_empty(x.shape).copy_(x.to(acc) @ corner(last["band"], length).to(acc).t())

    moving_sum.register_fake(lambda x, window: x.new_empty(x.shape))
    return moving_sum


broken = _make("broken", lambda band, length: band[-length:, :length])
fixed = _make("fixed", lambda band, length: band[:length, :length])


def reference(x, window):
    if x.dim() < 1 or not 1 <= window <= x.shape[-1] <= 4096:
        raise ValueError("expected rows of at most 4096 and a window that fits them")
    if not x.is_floating_point() or not (x.double().abs() <= 1e6).all():
        raise ValueError("expected floats of magnitude at most 1e6")
    return F.pad(x.double(), (window - 1, 0)).unfold(-1, window, 1).sum(-1).to(x.dtype)


def example():
    return torch.randn(4, 16), 3


def prove(op):
    for length in (6, 4):
        x = torch.arange(float(length))
        torch.testing.assert_close(op(x, 2), reference(x, 2))
