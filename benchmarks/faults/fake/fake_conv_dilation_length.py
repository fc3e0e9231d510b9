"""Valid correlation of each row with one filter. The fake of `broken` leaves the dilation out of the output length."""

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("h_fake_conv_dilation_length::broken", mutates_args=())
def broken(x: Tensor, taps: Tensor, dilation: int) -> Tensor:
    windows = x.double().unfold(-1, (len(taps) - 1) * dilation + 1, 1)[..., ::dilation]
    return x.new_empty(windows.shape[:-1]).copy_((windows * taps.double()).sum(-1))


@broken.register_fake
def _(x, taps, dilation):
    return x.new_empty(x.shape[0], x.shape[1] - (taps.shape[0] - 1))


@torch.library.custom_op("h_fake_conv_dilation_length::fixed", mutates_args=())
def fixed(x: Tensor, taps: Tensor, dilation: int) -> Tensor:
    windows = x.double().unfold(-1, (len(taps) - 1) * dilation + 1, 1)[..., ::dilation]
    return x.new_empty(windows.shape[:-1]).copy_((windows * taps.double()).sum(-1))


@fixed.register_fake
def _(x, taps, dilation):
    return x.new_empty(x.shape[0], x.shape[1] - (taps.shape[0] - 1) * dilation)


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(x, taps, dilation):
    if not (x.dim() == 2 and taps.dim() == 1 and len(taps) and _bounded(x, taps)):
        raise ValueError("expected bounded rows and a filter")
    if not (0 < dilation <= 1024 and (len(taps) - 1) * dilation < x.shape[1]):
        raise ValueError("expected a filter that fits")
    return F.conv1d(x.double()[:, None], taps.double()[None, None], dilation=dilation)[:, 0].to(x.dtype)


def example():
    return torch.randn(4, 32), torch.randn(3), 1


def prove(op):
    torch.library.opcheck(op, (torch.randn(2, 9), torch.randn(3), 2), test_utils="test_faketensor")
