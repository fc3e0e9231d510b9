"""Asymmetric int4 quantisation in groups, returning (codes two to a byte, scales, zero points). `broken` does not
widen a group's range to take in 0, so in a group of one sign the zero point is clamped and the codes saturate."""

import torch
import torch.nn.functional as F
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _kernel(w, group_size, bug):
    assert w.dtype in FLOATS and w.dim() == 2, "want a half, bfloat16 or float32 matrix"
    N, K = w.shape
    assert group_size in (16, 32, 64, 128) and K % group_size == 0, "group_size must be 16, 32, 64 or 128 and divide K"
    assert w.isfinite().all(), "weights must be finite"
    g = w.float().contiguous().view(N, K // group_size, group_size)
    lo, hi = g.amin(2), g.amax(2)
    if not bug:
        lo, hi = lo.clamp(max=0), hi.clamp(min=0)
    scales = ((hi * 0.5 - lo * 0.5) / 7.5).clamp(min=1e-30)  # halved first, so that the range cannot overflow
    zeros = (-lo / scales).round().clamp(0, 15)
    codes = ((g / scales[..., None]).round() + zeros[..., None]).clamp(0, 15).to(torch.uint8).view(N, K // 2, 2)
    return codes[..., 0] | codes[..., 1] << 4, scales, zeros.to(torch.uint8)


@torch.library.custom_op("b3_int4_group_zero_points::broken", mutates_args=())
def broken(w: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    return _kernel(w, group_size, bug=True)


@torch.library.custom_op("b3_int4_group_zero_points::fixed", mutates_args=())
def fixed(w: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    return _kernel(w, group_size, bug=False)


@broken.register_fake
@fixed.register_fake
def _(w, group_size):
    return (
        w.new_empty(w.shape[0], w.shape[1] // 2, dtype=torch.uint8),
        w.new_empty(w.shape[0], w.shape[1] // group_size, dtype=torch.float32),
        w.new_empty(w.shape[0], w.shape[1] // group_size, dtype=torch.uint8),
    )


def reference(w, group_size):
    g = w.float().reshape(len(w), w.shape[1] // group_size, group_size)
    lo, hi = F.pad(g, (0, 1)).aminmax(dim=2, keepdim=True)
    scales = ((hi / 2 - lo / 2) / 7.5).clamp(min=1e-30)
    zeros = torch.round(-lo / scales).clamp(0, 15)
    codes = (torch.round(g / scales) + zeros).clamp(0, 15).flatten(1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), scales[..., 0], zeros[..., 0].byte()


def example():
    return (torch.randn(32, 256) * 0.05).half(), 64


def prove(op):
    args = example()
    args[0][5, 64:128] += 0.5
    torch.testing.assert_close(op(*args), reference(*args), atol=0, rtol=1e-6)
