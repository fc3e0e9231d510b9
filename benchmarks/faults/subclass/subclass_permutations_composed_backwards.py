"""Two permutations through a wrapper that only records them until the data is needed. `broken` composes them in
the wrong order, which shows when they do not commute."""

import torch
from torch.utils._pytree import tree_map_only

SOURCE = None  # model-written, after no particular report


def _make(compose):
    class Deferred(torch.Tensor):
        def __new__(cls, payload, order):
            shape = [payload.shape[dim] for dim in order]
            self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=payload.dtype, device=payload.device)
            self.payload, self.order = payload, order
            return self

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            if func is torch.ops.aten.permute.default:
                return cls(args[0].payload, compose(args[0].order, args[1]))
            return func(*tree_map_only(cls, lambda t: t.payload.permute(t.order), args), **(kwargs or {}))

    class Defer(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: Deferred(x.detach(), list(range(x.dim()))))
        backward = staticmethod(lambda ctx, grad: grad)

    @torch.compiler.allow_in_graph
    def permute_twice(x, first, second):
        return Defer.apply(x).permute(first).permute(second).clone(memory_format=torch.contiguous_format)

    return lambda x, first, second: permute_twice(x, first, second)


broken = _make(lambda order, dims: [dims[dim] for dim in order])
fixed = _make(lambda order, dims: [order[dim] for dim in dims])


def reference(x, first, second):
    return x.permute(first).permute(second).clone(memory_format=torch.contiguous_format)


def example():
    return torch.randn(2, 3, 4, 5), (1, 0, 2, 3), (0, 1, 3, 2)


def prove(op):
    args = torch.arange(8.0).view(2, 2, 2), (1, 0, 2), (0, 2, 1)
    torch.testing.assert_close(op(*args), reference(*args))
