"""Matrix product that takes row-major or column-major operands through a leading dimension.
`broken` clamps that dimension up to the row length, which misreads an expanded (stride 0) operand."""

import torch
from torch import Tensor

SOURCE = "flagos-ai/FlagGems#6017"


def _operand(t):
    rows, cols = t.shape
    if t.stride(1) == 1:
        return t.as_strided(t.shape, (max(t.stride(0), cols), 1))
    if t.stride(0) == 1:
        return t.as_strided(t.shape, (1, max(t.stride(1), rows)))
    return t.contiguous()


def _gemm(a, b):
    return a.new_empty(a.shape[0], b.shape[1]).copy_(a.double() @ b.double())


@torch.library.custom_op("a_expanded_rows::broken", mutates_args=())
def broken(a: Tensor, b: Tensor) -> Tensor:
    return _gemm(_operand(a), _operand(b))


@torch.library.custom_op("a_expanded_rows::fixed", mutates_args=())
def fixed(a: Tensor, b: Tensor) -> Tensor:
    return _gemm(a, b)


@broken.register_fake
@fixed.register_fake
def _(a, b):
    return a.new_empty(a.shape[0], b.shape[1])


def reference(a, b):
    if a.dim() != 2 or b.dim() != 2 or a.dtype != b.dtype or not a.is_floating_point():
        raise ValueError("expected two float matrices of one dtype")
    return (a.double() @ b.double()).to(a.dtype)


def example():
    return torch.randn(8, 16), torch.randn(16, 32)


def prove(op):
    a = torch.arange(12.0).view(3, 4)[:1].expand(3, 4)
    b = torch.ones(4, 2)
    torch.testing.assert_close(op(a, b), reference(a, b))
