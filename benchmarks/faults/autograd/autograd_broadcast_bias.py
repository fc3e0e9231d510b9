"""Adds a broadcastable bias to attention scores. The backward of `broken` sums bias-sized chunks of the
gradient, which is right for leading broadcast dimensions and wrong for an inner dimension of size 1."""

import torch
from torch import Tensor

SOURCE = "HKUSTDial/flash-sparse-attention#193"


@torch.library.custom_op("a_broadcast_bias::broken", mutates_args=())
def broken(scores: Tensor, bias: Tensor) -> Tensor:
    return scores.new_empty(scores.shape).copy_(scores.double() + bias.double())


@torch.library.custom_op("a_broadcast_bias::fixed", mutates_args=())
def fixed(scores: Tensor, bias: Tensor) -> Tensor:
    return scores.new_empty(scores.shape).copy_(scores.double() + bias.double())


@broken.register_fake
@fixed.register_fake
def _(scores, bias):
    return scores.new_empty(scores.shape)


def _save(ctx, inputs, output):
    ctx.bias_shape = inputs[1].shape


def _broken_backward(ctx, grad):
    repeats = grad.numel() // max(ctx.bias_shape.numel(), 1)
    return grad, grad.double().reshape(repeats, *ctx.bias_shape).sum(0).to(grad.dtype)


def _fixed_backward(ctx, grad):
    return grad, grad.double().sum_to_size(ctx.bias_shape).to(grad.dtype)


broken.register_autograd(_broken_backward, setup_context=_save)
fixed.register_autograd(_fixed_backward, setup_context=_save)


def reference(scores, bias):
    if scores.dtype != bias.dtype or not scores.is_floating_point():
        raise ValueError("expected float tensors of one dtype")
    return (scores.double() + bias.double().expand(scores.shape)).to(scores.dtype)


def example():
    return torch.randn(2, 8, 16), torch.randn(8, 16)


def prove(op):
    def gradient(fn):
        bias = torch.zeros(3, 1, requires_grad=True)
        return torch.autograd.grad(fn(torch.zeros(3, 4), bias), bias, torch.arange(12.0).view(3, 4))

    torch.testing.assert_close(gradient(op), gradient(reference))
