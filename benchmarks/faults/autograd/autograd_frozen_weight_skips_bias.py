"""Linear layer with an optional bias. The backward of `broken` gets both parameter gradients from one step, which
it skips when the weight is frozen, so a bias that is trained alone gets no gradient."""

import torch
import torch.nn.functional as F

SOURCE = None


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


def _check(x, weight, bias):
    _floats(x, weight, *([] if bias is None else [bias]))
    _require(x.dim() == weight.dim() == 2 and x.shape[1] == weight.shape[1], "expected (n, k) and (m, k)")
    _require(bias is None or bias.shape == weight.shape[:1], "expected one bias for each output")


def _make(faulty):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.save_for_backward(x, weight)
            ctx.has_bias = bias is not None
            out = (_wide(weight) @ _wide(x).t()).t()
            return (out if bias is None else out + bias).to(x.dtype).clone(memory_format=torch.contiguous_format)

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            need_x, need_weight, need_bias = ctx.needs_input_grad
            g = _wide(grad)
            d_x = (g @ _wide(weight)).to(x.dtype) if need_x else None
            d_weight = d_bias = None
            if need_weight or (need_bias and not faulty):
                d_weight = (g.t() @ _wide(x)).to(x.dtype)
                d_bias = g.sum(0).to(x.dtype) if ctx.has_bias else None
            return d_x, d_weight, d_bias

    def linear(x, weight, bias=None):
        _check(x, weight, bias)
        return Linear.apply(x, weight, bias)

    return linear


broken, fixed = _make(True), _make(False)


def reference(x, weight, bias=None):
    _check(x, weight, bias)
    _bounded(1e4, x, weight, *([] if bias is None else [bias]))
    return F.linear(x.double(), weight.double(), None if bias is None else bias.double()).to(x.dtype)


def example():
    return torch.randn(5, 12), torch.randn(7, 12), torch.randn(7)


def prove(op):
    def gradient(fn):
        bias = torch.zeros(2, requires_grad=True)
        return torch.autograd.grad(fn(torch.ones(3, 4), torch.ones(2, 4), bias).sum(), bias, materialize_grads=True)

    torch.testing.assert_close(gradient(op), gradient(reference))
