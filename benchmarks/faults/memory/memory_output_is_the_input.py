"""Writes the sums and differences of the two halves of each row to `out`, which may be the input itself. `broken`
stores the sums before it loads the operands of the differences, so an in-place call reads its own output."""

import torch
from torch import Tensor

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _check(x, out):
    _floats(x, out)
    _require(x.dim() == 2 and x.shape == out.shape and x.shape[1] % 2 == 0, "expected equal matrices of even width")


def _make(name, faulty):
    @torch.library.custom_op(f"exotic_memory_output_is_the_input::{name}", mutates_args=("out",))
    def butterfly(x: Tensor, out: Tensor) -> None:
        _check(x, out)
        half = x.shape[1] // 2
        source = x if faulty else x.clone()
        out[:, :half] = source[:, :half] + source[:, half:]
        out[:, half:] = source[:, :half] - source[:, half:]

    butterfly.register_fake(lambda x, out: None)
    return butterfly


broken, fixed = _make("broken", True), _make("fixed", False)


def reference(x, out):
    _check(x, out)
    _require(all(n <= 1 or step > 0 for n, step in zip(out.shape, out.stride())), "the output overlaps itself")
    with torch.no_grad():
        left, right = x.tensor_split(2, 1)
        out.copy_(torch.cat([left + right, left - right], 1))


def example():
    return torch.randn(5, 12), torch.zeros(5, 12)


def prove(op):
    x = torch.tensor([[3.0, 1.0]])
    op(x, x)
    torch.testing.assert_close(x, torch.tensor([[4.0, 2.0]]))
