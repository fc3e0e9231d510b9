"""Power of square matrices by repeated squaring. For an exponent of 1 `broken` returns a clone, which keeps the
strides of a transposed input, while the fake always promises a contiguous result."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, memory_format):
    @torch.library.custom_op(f"fake_first_power_keeps_strides::{name}", mutates_args=())
    def power(a: Tensor, n: int) -> Tensor:
        if n == 1:
            return a.clone(memory_format=memory_format)
        result, square = torch.eye(a.shape[-1], dtype=torch.float64), a.double()
        for bit in range(n.bit_length()):
            result, square = result @ square if n >> bit & 1 else result, square @ square
        return a.new_empty(a.shape).copy_(result)

    power.register_fake(lambda a, n: a.new_empty(a.shape))
    return power


broken = _make("broken", torch.preserve_format)
fixed = _make("fixed", torch.contiguous_format)


def reference(a, n):
    if a.dim() < 2 or a.shape[-1] != a.shape[-2] or not 0 <= n <= 6:
        raise ValueError("expected square matrices and an exponent from 0 to 6")
    if not a.is_floating_point() or not (a.double().abs() <= 1e6).all():
        raise ValueError("expected floats of magnitude at most 1e6")
    result = torch.eye(a.shape[-1], dtype=torch.float64).expand(a.shape).clone()
    for _ in range(n):
        result = result @ a.double()
    return result.to(a.dtype)


def example():
    return torch.randn(2, 6, 6) / 2, 3


def prove(op):
    a = torch.randn(3, 3).t()
    promised, actual = op(a.to("meta"), 1).stride(), op(a, 1).stride()
    assert promised == actual, f"fake strides {promised}, real strides {actual}"
