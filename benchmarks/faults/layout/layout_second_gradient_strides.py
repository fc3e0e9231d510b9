"""Adds a residual and returns both tanh of the sum and the sum. The backward kernel of `broken` packs both incoming
gradients only when the first needs it, so a transposed gradient for the second alone is read in storage order."""

import torch
from torch import Tensor

SOURCE = "Dao-AILab/flash-attention#355"


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _wide(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def _check(x, residual):
    _floats(x, residual)
    _require(x.dim() == 2 and x.shape == residual.shape, "expected two matrices of one shape")


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_layout_second_gradient_strides::{name}", mutates_args=())
    def add_tanh(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        _check(x, residual)
        total = (_wide(x) + _wide(residual)).contiguous()
        return total.tanh().to(x.dtype), total.to(x.dtype)

    @torch.library.custom_op(f"exotic_layout_second_gradient_strides::{name}_backward", mutates_args=())
    def kernel(x: Tensor, residual: Tensor, d_out: Tensor, d_total: Tensor) -> Tensor:
        if not faulty or not d_out.is_contiguous() or 0 in d_total.stride():
            d_out, d_total = d_out.contiguous(), d_total.contiguous()
        d_out, d_total = (_wide(t.as_strided(x.shape, (x.shape[1], 1))) for t in (d_out, d_total))
        slope = (_wide(x) + _wide(residual)).cosh().pow(-2)
        return (d_out * slope + d_total).to(x.dtype).contiguous()

    def backward(ctx, d_out, d_total):
        grad = kernel(*ctx.saved_tensors, d_out, d_total)
        return grad, grad

    add_tanh.register_fake(lambda x, residual: (x.new_empty(x.shape), x.new_empty(x.shape)))
    kernel.register_fake(lambda x, residual, d_out, d_total: x.new_empty(x.shape))
    add_tanh.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return add_tanh


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(x, residual):
    _check(x, residual)
    _bounded(1e4, x, residual)
    total = x.double() + residual.double()
    return total.tanh().to(x.dtype), total.to(x.dtype)


def example():
    return torch.randn(6, 10), torch.randn(6, 10)


def prove(op):
    def gradient(fn):
        x = torch.zeros(2, 3, requires_grad=True)
        return torch.autograd.grad(fn(x, torch.zeros(2, 3)), x, (torch.ones(2, 3), torch.arange(6.0).view(3, 2).t()))

    torch.testing.assert_close(gradient(op), gradient(reference))
