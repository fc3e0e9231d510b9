"""Sums each sequence of a packed batch. The backward of `broken` takes any incoming gradient with a zero stride
for one repeated number, as after sum(); a gradient expanded along only one dimension is misread."""

from itertools import pairwise

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, is_uniform):
    @torch.library.custom_op(f"autograd_expanded_gradient_as_scalar::{name}", mutates_args=())
    def pool(x: Tensor, cu_seqlens: Tensor) -> Tensor:
        out = x.new_empty(len(cu_seqlens) - 1, x.shape[1])
        for i, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            out[i] = x[start:end].flip(0).sum(0, dtype=torch.promote_types(x.dtype, torch.float32))
        return out

    @torch.library.custom_op(f"autograd_expanded_gradient_as_scalar::{name}_backward", mutates_args=())
    def spread(grad: Tensor, cu_seqlens: Tensor, tokens: int) -> Tensor:
        out = grad.new_empty(tokens, grad.shape[1])
        if grad.numel() and is_uniform(step == 0 for step in grad.stride()):
            return out.fill_(grad[0, 0])
        return out.copy_(grad.repeat_interleave(cu_seqlens.diff().long(), dim=0))

    def save(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])
        ctx.tokens = inputs[0].shape[0]

    def save_offsets(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])

    pool.register_fake(lambda x, cu_seqlens: x.new_empty(cu_seqlens.shape[0] - 1, x.shape[1]))
    spread.register_fake(lambda grad, cu_seqlens, tokens: grad.new_empty(tokens, grad.shape[1]))
    pool.register_autograd(lambda ctx, g: (spread(g, *ctx.saved_tensors, ctx.tokens), None), setup_context=save)
    spread.register_autograd(lambda ctx, g: (pool(g, *ctx.saved_tensors), None, None), setup_context=save_offsets)
    return pool


broken = _make("broken", any)
fixed = _make("fixed", all)


def reference(x, cu_seqlens):
    if x.dim() != 2 or not x.is_floating_point() or not (x.double().abs() <= 1e6).all():
        raise ValueError("expected float tokens (total, width) of magnitude at most 1e6")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise ValueError("expected a vector of at least two integer offsets")
    if cu_seqlens[0] != 0 or cu_seqlens[-1] != len(x) or (cu_seqlens[1:] < cu_seqlens[:-1]).any():
        raise ValueError("offsets must rise from 0 to the number of tokens")
    token = torch.arange(len(x))
    member = (cu_seqlens[:-1, None] <= token) & (token < cu_seqlens[1:, None])
    return (member.double() @ x.double()).to(x.dtype)


def example():
    return torch.randn(24, 16), torch.tensor([0, 5, 16, 24], dtype=torch.int32)


def prove(op):
    def gradient(fn):
        x = torch.zeros(4, 3, requires_grad=True)
        return torch.autograd.grad(fn(x, torch.tensor([0, 1, 4])), x, torch.arange(3.0).expand(2, 3))

    torch.testing.assert_close(gradient(op), gradient(reference))
