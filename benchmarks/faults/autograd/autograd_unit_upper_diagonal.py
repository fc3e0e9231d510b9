"""Product with one triangle of a square matrix, whose diagonal may be implied ones. The backward of `broken` masks
the upper triangle with the lower one's offset, so the unread diagonal gets a gradient when both flags are set."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _triangle(a, upper, unit):
    part = a.triu(int(unit)) if upper else a.tril(-int(unit))
    return part + torch.eye(a.shape[0], dtype=a.dtype, device=a.device) if unit else part


def _make(name, upper_offset):
    @torch.library.custom_op(f"autograd_unit_upper_diagonal::{name}", mutates_args=())
    def trmm(a: Tensor, b: Tensor, upper: bool, unit: bool) -> Tensor:
        acc = torch.promote_types(a.dtype, torch.float32)
        total = b.new_zeros(b.shape, dtype=acc)
        for left, right in zip(_triangle(a.to(acc), upper, unit).split(32, 1), b.to(acc).split(32)):
            total += left @ right
        return total.to(b.dtype)

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.upper, ctx.unit = inputs[2:]

    def backward(ctx, grad):
        a, b, wide = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (*ctx.saved_tensors, grad))
        full = wide @ b.t()
        grad_a = full.triu(upper_offset(ctx.unit)) if ctx.upper else full.tril(-int(ctx.unit))
        return grad_a.to(grad.dtype), (_triangle(a, ctx.upper, ctx.unit).t() @ wide).to(grad.dtype), None, None

    trmm.register_fake(lambda a, b, upper, unit: b.new_empty(b.shape))
    trmm.register_autograd(backward, setup_context=save)
    return trmm


broken = _make("broken", lambda unit: 0)
fixed = _make("fixed", int)


def reference(a, b, upper, unit):
    if a.dim() != 2 or b.dim() != 2 or not a.shape[0] == a.shape[1] == b.shape[0]:
        raise ValueError("expected a (n, n) and b (n, m)")
    if a.dtype != b.dtype or not a.is_floating_point():
        raise ValueError("expected float tensors of one dtype")
    if not all((t.double().abs() <= 1e6).all() for t in (a, b)):
        raise ValueError("expected magnitudes of at most 1e6")
    row, col = torch.arange(len(a))[:, None], torch.arange(len(a))
    matrix = torch.where(col >= row if upper else col <= row, a.double(), 0.0)
    return ((torch.where(row == col, 1.0, matrix) if unit else matrix) @ b.double()).to(b.dtype)


def example():
    return torch.randn(8, 8), torch.randn(8, 5), False, False


def prove(op):
    def gradient(fn):
        a = torch.ones(3, 3, requires_grad=True)
        return torch.autograd.grad(fn(a, torch.ones(3, 2), True, True).sum(), a)

    torch.testing.assert_close(gradient(op), gradient(reference))
