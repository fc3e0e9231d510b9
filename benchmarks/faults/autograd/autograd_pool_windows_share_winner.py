"""Max pooling along the last dimension. The backward of `broken` stores each window's gradient at its winner and
does not add it, which loses gradient once the stride is below the kernel and two windows share a winner."""

import torch
import torch.nn.functional as F
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _winners(x, kernel, stride):
    inside = x.unfold(-1, kernel, stride).argmax(-1)
    return inside + torch.arange(inside.shape[-1], device=x.device) * stride


def _make(name, scatter):
    @torch.library.custom_op(f"autograd_pool_windows_share_winner::{name}", mutates_args=())
    def pool(x: Tensor, kernel: int, stride: int) -> Tensor:
        at = _winners(x, kernel, stride)
        return x.new_empty(at.shape).copy_(x.gather(-1, at))

    def save(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.window = inputs[1:]

    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        return scatter(wide.new_zeros(x.shape), -1, _winners(x, *ctx.window), wide).to(x.dtype), None, None

    pool.register_fake(lambda x, kernel, stride: x.new_empty(*x.shape[:-1], (x.shape[-1] - kernel) // stride + 1))
    pool.register_autograd(backward, setup_context=save)
    return pool


broken = _make("broken", torch.scatter)
fixed = _make("fixed", torch.scatter_add)


def reference(x, kernel, stride):
    if x.dim() != 3 or x.numel() == 0 or not x.is_floating_point() or not x.isfinite().all():
        raise ValueError("expected finite, non-empty x (batch, channels, length)")
    if not 0 < kernel <= x.shape[-1] or not 0 < stride < 2**20:
        raise ValueError("expected a kernel that fits and a positive stride")
    return F.max_pool1d(x.double(), kernel, stride, return_indices=True)[0].to(x.dtype)


def example():
    return torch.randn(2, 4, 16), 2, 2


def prove(op):
    def gradient(fn):
        x = torch.tensor([[[0.0, 5.0, 1.0, 2.0]]], requires_grad=True)
        return torch.autograd.grad(fn(x, 2, 1).sum(), x)

    torch.testing.assert_close(gradient(op), gradient(reference))
