"""Multiplies activations by a gate. To save memory, the backward of `broken` recovers the activations by dividing
the output by the gate, which is NaN wherever the gate is exactly zero."""

import torch


class _GateBroken(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        out = x * gate
        ctx.save_for_backward(out, gate)
        return out

    @staticmethod
    def backward(ctx, grad):
        out, gate = ctx.saved_tensors
        return grad * gate, grad * (out / gate)


def broken(x, gate):
    return _GateBroken.apply(x, gate.view_as(gate))


class _GateFixed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        out = x * gate
        ctx.save_for_backward(x, gate)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        return grad * gate, grad * x


def fixed(x, gate):
    return _GateFixed.apply(x, gate.view_as(gate))


def reference(x, gate):
    if not (x.shape == gate.shape and x.dtype == gate.dtype and x.is_floating_point()):
        raise ValueError("expected floats of one shape and dtype")
    return x * gate


def example():
    return torch.randn(8, 16), torch.rand(8, 16) + 0.1


def prove(op):
    x, gate = torch.ones(2), torch.tensor([0.0, 1.0], requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(fn(x, gate).sum(), gate) for fn in (op, reference)))
