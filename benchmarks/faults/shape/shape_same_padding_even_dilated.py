"""Depthwise convolution that keeps the length. `broken` halves the kernel before it applies the dilation, which
shifts the output when the kernel is even and the dilation is above 1."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, left_padding):
    @torch.library.custom_op(f"shape_same_padding_even_dilated::{name}", mutates_args=())
    def conv(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
        taps, length = weight.shape[1], x.shape[-1]
        left = left_padding(taps, dilation)
        acc = torch.promote_types(x.dtype, torch.float32)
        padded, total = F.pad(x.to(acc), (left, (taps - 1) * dilation - left)), x.new_zeros(x.shape, dtype=acc)
        for tap in reversed(range(taps)):
            total += padded[..., tap * dilation : tap * dilation + length] * weight[:, tap, None].to(acc)
        return total.to(x.dtype)

    conv.register_fake(lambda x, weight, dilation: x.new_empty(x.shape))
    return conv


broken = _make("broken", lambda taps, dilation: (taps - 1) // 2 * dilation)
fixed = _make("fixed", lambda taps, dilation: (taps - 1) * dilation // 2)


def reference(x, weight, dilation):
    if x.dim() != 3 or weight.dim() != 2 or len(weight) != x.shape[1] or 0 in (*x.shape, *weight.shape):
        raise ValueError("expected non-empty x (batch, channels, length) and weight (channels, taps)")
    if not 1 <= dilation <= 64:
        raise ValueError("expected a dilation from 1 to 64")
    if x.dtype != weight.dtype or not x.is_floating_point():
        raise ValueError("expected float tensors of one dtype")
    if not all((t.double().abs() <= 1e6).all() for t in (x, weight)):
        raise ValueError("expected magnitudes of at most 1e6")
    out = F.conv1d(x.double(), weight.double()[:, None], padding="same", dilation=dilation, groups=len(weight))
    return out.to(x.dtype)


def example():
    return torch.randn(2, 4, 16), torch.randn(4, 3), 1


def prove(op):
    args = torch.arange(6.0).view(1, 1, 6), torch.ones(1, 2), 2
    torch.testing.assert_close(op(*args), reference(*args))
