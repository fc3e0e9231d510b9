"""x @ w through a wrapper that stores a column-major w as its transpose plus a flag, and clones itself by flattening
and unflattening. `broken` leaves the flag out of __tensor_flatten__, so the clone forgets it."""

import torch
from torch.utils._pytree import tree_map_only

SOURCE = "meta-pytorch/float8_experimental#164"


def _make(saved_fields):
    class Stored(torch.Tensor):
        def __new__(cls, payload, shape, flipped=False):
            self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=payload.dtype, device=payload.device)
            self.payload, self.flipped = payload, flipped
            return self

        def __tensor_flatten__(self):
            return ["payload"], {name: getattr(self, name) for name in saved_fields}

        @staticmethod
        def __tensor_unflatten__(inner, context, outer_size, outer_stride):
            return Stored(inner["payload"], outer_size, **context)

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            if func in (torch.ops.aten.clone.default, torch.ops.aten.detach.default):
                names, context = args[0].__tensor_flatten__()
                inner = {name: func(getattr(args[0], name)) for name in names}
                return cls.__tensor_unflatten__(inner, context, args[0].shape, args[0].stride())
            return func(
                *tree_map_only(cls, lambda w: w.payload.t() if w.flipped else w.payload, args), **(kwargs or {})
            )

    class Store(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            flipped = bool(w.stride(0) < w.stride(1))
            return Stored((w.t() if flipped else w).detach().contiguous(), w.shape, flipped)

        backward = staticmethod(lambda ctx, grad: grad)

    @torch.compiler.allow_in_graph
    def stored_mm(x, w):
        return torch.mm(x, Store.apply(w).clone())

    return lambda x, w: stored_mm(x, w)


broken = _make(())
fixed = _make(("flipped",))


def reference(x, w):
    return torch.mm(x, w)


def example():
    return torch.randn(4, 8), torch.randn(8, 8)


def prove(op):
    x, w = torch.eye(3), torch.arange(9.0).view(3, 3).t()
    torch.testing.assert_close(op(x, w), reference(x, w))
