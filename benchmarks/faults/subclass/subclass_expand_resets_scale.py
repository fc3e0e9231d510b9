"""Product with a weight wrapper that applies its scale after the multiplication. `broken` rebuilds the wrapper
without the scale in expand, which matmul calls only for a batched input that it cannot fold into one matrix."""

import torch
from torch.utils._pytree import tree_map_only

SOURCE = None  # model-written, after no particular report
aten = torch.ops.aten


def _make(expanded_scale):
    class Scaled(torch.Tensor):
        def __new__(cls, payload, scale):
            self = torch.Tensor._make_wrapper_subclass(cls, payload.shape, dtype=payload.dtype, device=payload.device)
            self.payload, self.scale = payload, scale
            return self

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            if func is aten.expand.default:
                return cls(func(args[0].payload, *args[1:]), expanded_scale(args[0].scale))
            if func in (aten.mm.default, aten.bmm.default) and isinstance(args[1], cls):
                acc = torch.promote_types(args[0].dtype, torch.float32)
                return (func(args[0].to(acc), args[1].payload.to(acc)) * args[1].scale).to(args[0].dtype)
            return func(*tree_map_only(cls, lambda w: w.payload * w.scale, args), **(kwargs or {}))

    class Wrap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w, scale):
            ctx.scale = scale
            return Scaled(w.detach().clone(memory_format=torch.contiguous_format), scale)

        backward = staticmethod(lambda ctx, grad: (grad * ctx.scale, None))

    @torch.compiler.allow_in_graph
    def scaled_matmul(x, w, scale):
        return x @ Wrap.apply(w, scale)

    return lambda x, w, scale: scaled_matmul(x, w, scale)


broken = _make(lambda scale: 1.0)
fixed = _make(lambda scale: scale)


def reference(x, w, scale):
    if x.dim() < 2 or w.dim() != 2 or not 1 / 16 <= scale <= 16:
        raise ValueError("expected x (..., m, k), w (k, n) and a scale from 1/16 to 16")
    if not x.is_floating_point() or not all(t.dtype == x.dtype and (t.abs() <= 100).all() for t in (x, w)):
        raise ValueError("expected one float dtype and magnitudes of at most 100")
    return (x.double() @ w.double() * scale).to(x.dtype)


def example():
    return torch.randn(2, 4, 16), torch.randn(16, 8), 1.0


def prove(op):
    args = torch.ones(3, 2, 4).transpose(0, 1), torch.ones(4, 5), 0.5
    torch.testing.assert_close(op(*args), reference(*args))
