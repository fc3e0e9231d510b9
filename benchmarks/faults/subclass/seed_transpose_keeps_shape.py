"""F.linear over a packed-weight wrapper subclass. `broken` transposes by flipping a flag but keeps the old
shape, which matters once a non-contiguous batched input sends a non-square weight through matmul."""

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

SOURCE = "pytorch/pytorch#110420"
aten = torch.ops.aten


def _make(transposed_shape):
    class Packed(torch.Tensor):
        def __new__(cls, payload, flipped, shape):
            self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=payload.dtype, device=payload.device)
            self.payload, self.flipped = payload, flipped
            return self

        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs=None):
            if func is aten.t.default:
                return cls(args[0].payload, not args[0].flipped, transposed_shape(args[0].shape))
            return func(
                *tree_map_only(cls, lambda w: w.payload.t() if w.flipped else w.payload, args), **(kwargs or {})
            )

    class Pack(torch.autograd.Function):
        forward = staticmethod(lambda ctx, w: Packed(w.clone(memory_format=torch.contiguous_format), False, w.shape))
        backward = staticmethod(lambda ctx, grad: grad)

    @torch.compiler.allow_in_graph
    def packed_linear(x, weight, bias):
        return F.linear(x, Pack.apply(weight), bias)

    return lambda x, weight, bias: packed_linear(x, weight, bias)


broken = _make(lambda shape: shape)
fixed = _make(lambda shape: shape[::-1])


def reference(x, weight, bias):
    if x.dim() < 2 or weight.dim() != 2 or bias.shape != weight.shape[:1]:
        raise ValueError("expected x (..., m, k), weight (n, k) and bias (n,)")
    if not x.dtype == weight.dtype == bias.dtype:
        raise TypeError("dtypes must match")
    return F.linear(x, weight, bias)


def example():
    return torch.randn(2, 4, 16), torch.randn(16, 16), torch.randn(16)


def prove(op):
    args = torch.randn(4, 2, 16).transpose(0, 1), torch.randn(32, 16), torch.randn(32)
    torch.testing.assert_close(op(*args), reference(*args))
