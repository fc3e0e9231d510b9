"""The number of tiles in a row is capped, so the end of a row of a large vocabulary is dropped."""

import torch
import triton
import triton.language as tl

NEEDS_GPU = True


@triton.jit
def _square_sum(X, Y, N, END, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, END, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        x = tl.load(X + row * N + columns, columns < N, 0.0).to(tl.float32)
        total += x * x
    tl.store(Y + row, tl.sum(total))


def _launch(x, most):
    assert x.dtype != torch.float64
    y = x.new_zeros(x.shape[:-1], dtype=torch.float32)
    if x.numel():
        _square_sum[(y.numel(),)](x.contiguous(), y, x.shape[-1], min(x.shape[-1], most), 2048)
    return y


def broken(x):
    return _launch(x, 65536)


def fixed(x):
    return _launch(x, 2**62)


def reference(x):
    return x.float().square().sum(-1)


def example():
    return (torch.randn(8, 4096, device="cuda", dtype=torch.bfloat16),)


def prove(op):
    x = torch.randn(2, 128256, device="cuda", dtype=torch.bfloat16)
    torch.testing.assert_close(op(x), reference(x), rtol=1e-3, atol=0)
