"""Swaps the first two dimensions into a new contiguous tensor. `broken` relies on contiguous() to copy, so it
returns a view of its input, against the schema, when either size is 1 or the input is already transposed."""

import torch

SOURCE = "sgl-project/sglang#34997"

_library = torch.library.Library("a_contiguous_alias", "DEF")


def _allocate(x):
    return x.new_empty(x.transpose(0, 1).shape)


def _define(name, kernel):
    _library.define(f"{name}(Tensor x) -> Tensor")
    _library.impl(name, kernel, "CPU")
    op = getattr(torch.ops.a_contiguous_alias, name).default
    torch.library.register_fake(op, _allocate, lib=_library)
    torch.library.register_autograd(op, lambda ctx, grad: grad.transpose(0, 1), lib=_library)
    return op


broken = _define("broken", lambda x: x.transpose(0, 1).contiguous())
fixed = _define("fixed", lambda x: _allocate(x).copy_(x.transpose(0, 1)))


def reference(x):
    if x.dim() < 2:
        raise ValueError("expected at least two dimensions")
    return x.transpose(0, 1).clone(memory_format=torch.contiguous_format)


def example():
    return (torch.randn(8, 4, 16),)


def prove(op):
    x = torch.ones(1, 3, 2)
    op(x).zero_()
    torch.testing.assert_close(x, torch.ones(1, 3, 2))
