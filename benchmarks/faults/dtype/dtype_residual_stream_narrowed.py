"""Adds a branch to the residual stream, which may be wider than the branch, and returns the new stream with its RMS
norm. `broken` loads the stream in the branch's dtype, so a float32 stream beside a half branch loses its low bits."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, load):
    @torch.library.custom_op(f"dtype_residual_stream_narrowed::{name}", mutates_args=())
    def add_norm(x: Tensor, residual: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        acc = torch.promote_types(residual.dtype, torch.float32)
        total = x.to(acc) + load(residual, x).to(acc)
        squares = sum(tile.square().sum(-1, keepdim=True) for tile in total.split(64, -1))
        normed = total * (squares / x.shape[-1] + eps).rsqrt()
        return residual.new_empty(x.shape).copy_(total), x.new_empty(x.shape).copy_(normed)

    add_norm.register_fake(lambda x, residual, eps: (residual.new_empty(x.shape), x.new_empty(x.shape)))
    return add_norm


broken = _make("broken", lambda residual, x: residual.to(x.dtype))
fixed = _make("fixed", lambda residual, x: residual)


def reference(x, residual, eps):
    if x.dim() < 1 or x.shape != residual.shape or x.shape[-1] == 0 or not 1e-12 <= eps <= 1:
        raise ValueError("expected non-empty rows of one shape and a small positive eps")
    if not x.is_floating_point() or residual.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
        raise ValueError("the stream must have the branch's dtype, or float32 beside a half branch")
    if not all((t.double().abs() <= 1e4).all() for t in (x, residual)):
        raise ValueError("expected magnitudes of at most 1e4")
    total = x.double() + residual.double()
    return total.to(residual.dtype), (total / (total.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype)


def example():
    return torch.randn(8, 32), torch.randn(8, 32), 1e-5


def prove(op):
    args = torch.zeros(1, 2, dtype=torch.bfloat16), torch.tensor([[1.003, 2.0]]), 1e-5
    torch.testing.assert_close(op(*args), reference(*args))
