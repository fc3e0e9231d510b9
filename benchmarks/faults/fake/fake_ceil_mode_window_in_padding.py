"""Max pooling with padding and an optional ceiling. A last window that would start beyond the input is dropped;
the fake of `broken` still counts it, which takes ceil_mode and a stride that leaves such a window."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _uncorrected(length, kernel, stride, padding, ceil_mode):
    return (length + 2 * padding - kernel + (stride - 1 if ceil_mode else 0)) // stride + 1


def _windows(length, kernel, stride, padding, ceil_mode):
    count = _uncorrected(length, kernel, stride, padding, ceil_mode)
    return torch.sym_min(count, (length + padding - 1) // stride + 1) if ceil_mode else count


def _make(name, promised):
    @torch.library.custom_op(f"fake_ceil_mode_window_in_padding::{name}", mutates_args=())
    def pool(x: Tensor, kernel: int, stride: int, padding: int, ceil_mode: bool) -> Tensor:
        starts = torch.arange(_windows(x.shape[-1], kernel, stride, padding, ceil_mode)) * stride - padding
        taps = (starts[:, None] + torch.arange(kernel)).clamp(0, x.shape[-1] - 1)  # an edge value may count twice
        return x.new_empty(*x.shape[:-1], len(starts)).copy_(x[..., taps].amax(-1))

    @pool.register_fake
    def _(x, kernel, stride, padding, ceil_mode):
        return x.new_empty(*x.shape[:-1], promised(x.shape[-1], kernel, stride, padding, ceil_mode))

    return pool


broken = _make("broken", _uncorrected)
fixed = _make("fixed", _windows)


def reference(x, kernel, stride, padding, ceil_mode):
    return F.max_pool1d(x, kernel, stride, padding, ceil_mode=ceil_mode, return_indices=True)[0]


def example():
    return torch.randn(2, 4, 16), 3, 2, 1, False


def prove(op):
    x = torch.zeros(1, 1, 5)
    promised, actual = op(x.to("meta"), 2, 2, 1, True).shape, op(x, 2, 2, 1, True).shape
    assert promised == actual, f"fake shape {promised}, real shape {actual}"
