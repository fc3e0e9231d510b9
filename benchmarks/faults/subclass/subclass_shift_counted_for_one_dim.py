"""Sum of x + shift through a wrapper that adds the shift after the reduction. `broken` counts the summed elements
along the first listed dimension only, so it is wrong for a non-zero shift and two or more dimensions."""

import math

import torch
from torch.utils._pytree import tree_map_only

SOURCE = None  # model-written, after no particular report


def _make(counted):
    class Shifted(torch.Tensor):
        def __new__(cls, payload, shift):
            self = torch.Tensor._make_wrapper_subclass(cls, payload.shape, dtype=payload.dtype, device=payload.device)
            self.payload, self.shift = payload, shift
            return self

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            if func is torch.ops.aten.sum.dim_IntList:
                x, count = args[0].payload, math.prod(args[0].shape[dim] for dim in counted(args[1]))
                return (func(x.double(), *args[1:]) + args[0].shift * count).to(x.dtype)
            return func(*tree_map_only(cls, lambda t: t.payload + t.shift, args), **(kwargs or {}))

    class Shift(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, shift: Shifted(x.detach(), shift))
        backward = staticmethod(lambda ctx, grad: (grad, None))

    @torch.compiler.allow_in_graph
    def shifted_sum(x, shift, dims):
        return Shift.apply(x, shift).sum(dims)

    return lambda x, shift, dims: shifted_sum(x, shift, dims)


broken = _make(lambda dims: dims[:1])
fixed = _make(lambda dims: dims)


def reference(x, shift, dims):
    if not dims or not all(-x.dim() <= dim < x.dim() for dim in dims) or not abs(shift) <= 1e3:
        raise ValueError("expected at least one dimension of x and a shift of magnitude at most 1e3")
    if not x.is_floating_point() or not (x.double().abs() <= 1e6).all():
        raise ValueError("expected floats of magnitude at most 1e6")
    return (x.double() + shift).sum(dims).to(x.dtype)


def example():
    return torch.randn(4, 6, 8), 0.0, (1, 2)


def prove(op):
    args = torch.zeros(2, 3, 4), 0.5, (1, 2)
    torch.testing.assert_close(op(*args), reference(*args))
