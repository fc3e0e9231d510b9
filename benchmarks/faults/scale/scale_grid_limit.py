"""Rows go on the second axis of the grid, which holds at most 65,535 blocks."""

import torch
import triton
import triton.language as tl

NEEDS_GPU = True


@triton.jit
def _add_bias(X, B, Y, N, ROW_AXIS: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(ROW_AXIS).to(tl.int64) * N
    for first in range(0, N, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < N
        tl.store(Y + start + columns, tl.load(X + start + columns, inside) + tl.load(B + columns, inside), inside)


def _launch(x, bias, axis):
    assert bias.shape == x.shape[-1:] and bias.dtype == x.dtype
    x = x.contiguous()
    y = torch.empty_like(x)
    if y.numel():
        rows = x.numel() // x.shape[-1]
        _add_bias[(1, rows) if axis else (rows,)](x, bias.contiguous(), y, x.shape[-1], axis, 1024)
    return y


def broken(x, bias):
    return _launch(x, bias, 1)


def fixed(x, bias):
    return _launch(x, bias, 0)


def reference(x, bias):
    return x + bias


def example():
    return torch.randn(128, 512, device="cuda").half(), torch.randn(512, device="cuda").half()


def prove(op):
    x, bias = example()
    x = x.repeat(513, 1)
    torch.testing.assert_close(op(x, bias), x + bias)
