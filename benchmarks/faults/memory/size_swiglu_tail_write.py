"""Clamped SwiGLU on interleaved pairs, four outputs to a work item. `broken` checks only the first of the four, so
it writes up to 3 elements past `out` when their count is not a multiple of 4. The result itself is right. The real op
allocates its output; here the caller does, so that the stray write can land on something."""

import torch
from torch import Tensor

SOURCE = "sgl-project/sgl-kernel-xpu#469"


def _kernel(out, x, alpha, limit, bug):
    assert x.dim() == 2 and out.shape == (x.shape[0], x.shape[1] // 2) and x.shape[1] % 2 == 0
    assert out.is_contiguous() and x.is_contiguous() and out.dtype == x.dtype
    gate, up = x.float().view(-1, 2).unbind(1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    out.view(-1).copy_(gate / (1 + (-alpha * gate).exp()) * (up + 1))
    if bug:
        end = out.storage_offset() + out.numel()
        out.new_empty(0).set_(out.untyped_storage())[end : end + -out.numel() % 4] = 0


@torch.library.custom_op("r_size_swiglu_tail_write::broken", mutates_args=("out",))
def broken(out: Tensor, x: Tensor, alpha: float, limit: float) -> None:
    return _kernel(out, x, alpha, limit, bug=True)


@torch.library.custom_op("r_size_swiglu_tail_write::fixed", mutates_args=("out",))
def fixed(out: Tensor, x: Tensor, alpha: float, limit: float) -> None:
    return _kernel(out, x, alpha, limit, bug=False)


def reference(out, x, alpha, limit):
    gate, up = x[:, ::2].clamp(max=limit), x[:, 1::2].clamp(-limit, limit)
    out.copy_(gate * torch.sigmoid(alpha * gate) * (up + 1))


def example():
    return torch.empty(16, 256, dtype=torch.bfloat16), torch.randn(16, 512).bfloat16(), 1.702, 7.0


def prove(op):
    arena = torch.ones(32, dtype=torch.bfloat16)
    op(arena[:15].view(3, 5), torch.randn(3, 10).bfloat16(), 1.702, 7.0)
    assert (arena[15:] == 1).all()
