"""Doubles a tensor and reverses its rows with a flat-indexing kernel. `broken` calls contiguous() outside a kernel
tagged flexible_layout; Inductor (not aot_eager) then keeps a transposed input's layout and the result is wrong."""

import torch
from torch import Tensor

COMPILE = True
SOURCE = "pytorch/pytorch#130243"


def _reverse_packed(x):
    return x.new_empty(x.shape).copy_(x.as_strided((x.numel(),), (1,)).view(x.shape).flip(-1))


@torch.library.custom_op("a_flexible_layout::reverse_packed", mutates_args=(), tags=(torch.Tag.flexible_layout,))
def _needs_packed(x: Tensor) -> Tensor:
    return _reverse_packed(x)


@torch.library.custom_op("a_flexible_layout::reverse", mutates_args=())
def _any_layout(x: Tensor) -> Tensor:
    return _reverse_packed(x.contiguous())


for _kernel in (_needs_packed, _any_layout):
    _kernel.register_fake(lambda x: x.new_empty(x.shape))
    _kernel.register_autograd(lambda ctx, grad: grad.flip(-1))


def broken(x):
    return _needs_packed((x * 2).contiguous())


def fixed(x):
    return _any_layout(x * 2)


def reference(x):
    if x.dim() < 1 or not x.is_floating_point():
        raise ValueError("expected float rows")
    return (x * 2).flip(-1)


def example():
    return (torch.randn(8, 16),)


def prove(op):
    torch.compiler.reset()
    x = torch.arange(24.0).view(6, 4).t()
    torch.testing.assert_close(torch.compile(op, backend="inductor", fullgraph=True)(x), reference(x))
