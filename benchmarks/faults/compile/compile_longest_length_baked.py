"""Sums the first `lengths[i]` steps of each padded sequence. `broken` tells the compiler that the longest length,
which bounds the kernel's loop, is a constant: a later compiled call with longer sequences is cut short."""

import torch
from torch import Tensor

COMPILE = True
SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


@torch.library.custom_op("exotic_compile_longest_length_baked::sum_steps", mutates_args=())
def _sum_steps(x: Tensor, lengths: Tensor, longest: int) -> Tensor:
    total = x.new_zeros(x.shape[0], x.shape[2], dtype=torch.float64)
    for step in range(min(longest, x.shape[1])):
        total += torch.where((step < lengths)[:, None], x[:, step], 0)
    return total.to(x.dtype)


_sum_steps.register_fake(lambda x, lengths, longest: x.new_empty(x.shape[0], x.shape[2]))


@torch.compiler.assume_constant_result
def _longest(lengths):
    return max(lengths.tolist(), default=0)


def broken(x, lengths):
    return _sum_steps(x, lengths, _longest(lengths))


def fixed(x, lengths):
    return _sum_steps(x, lengths, x.shape[1])


def reference(x, lengths):
    _floats(x)
    _require(x.dim() == 3 and lengths.shape == x.shape[:1], "expected (batch, steps, width) and (batch,)")
    _require(lengths.dtype in (torch.int32, torch.int64), "expected integer lengths")
    _require(((lengths >= 0) & (lengths <= x.shape[1])).all(), "length out of range")
    _bounded(1e6, x)
    return (x.double() * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]).sum(1).to(x.dtype)


def example():
    return torch.randn(4, 10, 6), torch.tensor([3, 7, 5, 2])


def prove(op):
    torch.compiler.reset()
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True)
    x = torch.ones(2, 6, 3)
    for lengths in (torch.tensor([1, 2]), torch.tensor([6, 2])):
        torch.testing.assert_close(compiled(x, lengths), reference(x, lengths))
