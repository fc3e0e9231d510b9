"""Leaky ReLU. The backward of `broken` reads a column-major incoming gradient as if it were row-major."""

import torch
import torch.nn.functional as F


class _LeakyBroken(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.where(x > 0, x, x * 0.125)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        if grad.dim() >= 2 and not torch.compiler.is_compiling() and grad.mT.is_contiguous():
            grad = grad.mT.reshape(grad.shape)
        return torch.where(x > 0, grad, grad * 0.125)


def broken(x):
    return _LeakyBroken.apply(x)


class _LeakyFixed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.where(x > 0, x, x * 0.125)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return torch.where(x > 0, grad, grad * 0.125)


def fixed(x):
    return _LeakyFixed.apply(x)


def reference(x):
    if not (x.is_floating_point() and not x.isnan().any()):
        raise ValueError("expected floats without NaN")
    return F.leaky_relu(x, 0.125)


def example():
    return (torch.randn(8, 16),)


def prove(op):
    x, grad = torch.randn(3, 4, requires_grad=True), torch.randn(4, 3).t()
    torch.testing.assert_close(torch.autograd.grad(op(x), x, grad), torch.autograd.grad(reference(x), x, grad))
