"""Grouped transposed convolution. Its weight holds the output channels of one group; the fake of `broken` takes
them for all of the output channels, which is right for a single group only."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _allocate(x, weight, stride, groups):
    return x.new_empty(*x.shape[:-2], weight.shape[1] * groups, (x.shape[-1] - 1) * stride + weight.shape[2])


def _make(name, promise):
    @torch.library.custom_op(f"fake_transposed_conv_groups::{name}", mutates_args=())
    def deconv(x: Tensor, weight: Tensor, stride: int, groups: int) -> Tensor:
        out = _allocate(x, weight, stride, groups)
        acc = torch.promote_types(x.dtype, torch.float64)
        total, span = torch.zeros_like(out, dtype=acc), (x.shape[-1] - 1) * stride + 1
        source = x.to(acc).unflatten(-2, (groups, -1))
        for tap, matrix in enumerate(weight.to(acc).unflatten(0, (groups, -1)).unbind(-1)):
            total[..., tap : tap + span : stride] += (matrix.mT @ source).flatten(-3, -2)
        return out.copy_(total)

    deconv.register_fake(promise)
    return deconv


broken = _make("broken", lambda x, weight, stride, groups: _allocate(x, weight, stride, 1))
fixed = _make("fixed", _allocate)


def reference(x, weight, stride, groups):
    if 0 in (*x.shape[-2:], *weight.shape) or not x.is_floating_point() or x.dtype != weight.dtype:
        raise ValueError("expected non-empty signals and filters of one float dtype")
    return F.conv_transpose1d(x.double(), weight.double(), stride=stride, groups=groups).to(x.dtype)


def example():
    return torch.randn(2, 6, 10), torch.randn(6, 4, 3), 2, 1


def prove(op):
    x, weight = torch.ones(1, 4, 3), torch.ones(4, 3, 2)
    promised, actual = op(x.to("meta"), weight.to("meta"), 1, 2).shape, op(x, weight, 1, 2).shape
    assert promised == actual, f"fake shape {promised}, real shape {actual}"
