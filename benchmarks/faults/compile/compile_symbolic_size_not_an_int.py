"""Nearest-neighbour upsampling by a pair of whole factors. The fake of `broken` insists that the output sizes are
ints; they are until a second image size makes them symbolic, and then compilation fails."""

import torch
from torch import Tensor

COMPILE = True
SOURCE = None  # model-written, after no particular report


def _make(name, size_types):
    @torch.library.custom_op(f"compile_symbolic_size_not_an_int::{name}", mutates_args=())
    def resize(x: Tensor, size: list[int]) -> Tensor:
        rows, cols = (torch.arange(new) * old // new for new, old in zip(size, x.shape[2:]))
        return x.new_empty(*x.shape[:2], *size).copy_(x[:, :, rows[:, None], cols])

    @resize.register_fake
    def _(x, size):
        if not all(isinstance(n, size_types) for n in size):
            raise TypeError(f"sizes must be integers, got {size}")
        return x.new_empty(*x.shape[:2], *size)

    return lambda x, factors: resize(x, [x.shape[2] * factors[0], x.shape[3] * factors[1]])


broken = _make("broken", int)
fixed = _make("fixed", (int, torch.SymInt))


def reference(x, factors):
    if x.dim() != 4 or 0 in x.shape[2:] or not x.is_floating_point():
        raise ValueError("expected float images (batch, channels, height, width)")
    if len(factors) != 2 or not all(1 <= n <= 8 for n in factors):
        raise ValueError("expected two factors from 1 to 8")
    return x.repeat_interleave(factors[0], 2).repeat_interleave(factors[1], 3)


def example():
    return torch.randn(2, 3, 6, 8), (2, 2)


def prove(op):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: op(x, (2, 2)), backend="aot_eager", fullgraph=True)
    for height in (4, 5):
        x = torch.randn(2, 3, height, 6)
        try:
            actual = compiled(x)
        except (RuntimeError, TypeError) as error:
            raise AssertionError(f"does not compile at height {height}") from error
        torch.testing.assert_close(actual, reference(x, (2, 2)))
