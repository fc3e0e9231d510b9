"""Rolls a tensor along several dimensions, one copy for each shift that moves anything. When every shift is a
whole number of turns `broken` has copied nothing, and returns a view of its input against the schema."""

import torch

SOURCE = None  # model-written, after no particular report
_library = torch.library.Library("schema_full_turn_returns_input", "DEF")


def _define(name, finish):
    def roll(x, shifts, dims):
        out = x if dims else x.flatten()
        for shift, dim in zip(shifts, dims or [0]):
            if x.numel() and (cut := -shift % out.shape[dim]):
                out = torch.cat(out.tensor_split([cut], dim)[::-1], dim)
        return finish(out).view(x.shape)

    def save(ctx, inputs, output):
        ctx.shifts, ctx.dims = inputs[1:]

    def backward(ctx, grad):
        return op(grad, [-shift for shift in ctx.shifts], ctx.dims), None, None

    _library.define(f"{name}(Tensor x, SymInt[] shifts, SymInt[] dims) -> Tensor")
    _library.impl(name, lambda x, shifts, dims: roll(x, shifts, dims).detach(), "CPU")
    op = getattr(torch.ops.schema_full_turn_returns_input, name).default
    torch.library.register_fake(op, lambda x, shifts, dims: x.new_empty(x.shape), lib=_library)
    torch.library.register_autograd(op, backward, setup_context=save, lib=_library)
    return op


broken = _define("broken", torch.Tensor.contiguous)
fixed = _define("fixed", lambda out: out.new_empty(out.shape).copy_(out))


def reference(x, shifts, dims):
    return x.roll(shifts, dims)


def example():
    return torch.randn(2, 8, 12), (3, -2), (1, 2)


def prove(op):
    x = torch.ones(2, 3, 4)
    op(x, (3, 0), (1, 2)).zero_()
    torch.testing.assert_close(x, torch.ones(2, 3, 4))
