"""Per-channel scale and shift of an NCHW image. `broken` has a channels_last fast path that writes its
results in memory order into an output allocated as NCHW. Every other layout is copied first and is fine."""

import torch
from torch import Tensor

SOURCE = "pytorch/pytorch#62594"


def _affine(x, scale, shift):
    return x.double() * scale.double()[:, None, None] + shift.double()[:, None, None]


def _affine_nhwc(x, scale, shift):
    return x.permute(0, 2, 3, 1).double() * scale.double() + shift.double()


@torch.library.custom_op("a_channels_last::broken", mutates_args=())
def broken(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    if x.is_contiguous(memory_format=torch.channels_last):
        out.view(-1).copy_(_affine_nhwc(x, scale, shift).flatten())
        return out
    return out.copy_(_affine(x.contiguous(), scale, shift))


@torch.library.custom_op("a_channels_last::fixed", mutates_args=())
def fixed(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    if x.is_contiguous(memory_format=torch.channels_last):
        out.permute(0, 2, 3, 1).copy_(_affine_nhwc(x, scale, shift))
        return out
    return out.copy_(_affine(x.contiguous(), scale, shift))


@broken.register_fake
@fixed.register_fake
def _(x, scale, shift):
    return x.new_empty(x.shape)


def reference(x, scale, shift):
    if x.dim() != 4 or not scale.shape == shift.shape == x.shape[1:2]:
        raise ValueError("expected an NCHW image and one scale and shift per channel")
    if not all(t.is_floating_point() for t in (x, scale, shift)):
        raise ValueError("expected float tensors")
    return (x.double() * scale.double()[:, None, None] + shift.double()[:, None, None]).to(x.dtype)


def example():
    return torch.randn(2, 4, 8, 8), torch.randn(4), torch.randn(4)


def prove(op):
    x = torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    args = x, torch.tensor([1.0, 2.0]), torch.zeros(2)
    torch.testing.assert_close(op(*args), reference(*args))
