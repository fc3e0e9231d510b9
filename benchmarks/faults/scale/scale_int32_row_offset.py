"""The offset of a row is computed in 32 bits, so rows past 2^31 elements wrap around."""

import torch
import triton
import triton.language as tl

NEEDS_GPU = True


@triton.jit
def _centre(X, Y, N, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    start = row.to(tl.int64) * N if WIDE else row * N
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, N, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        total += tl.load(X + start + columns, columns < N, 0.0).to(tl.float32)
    mean = tl.sum(total) / N
    for first in range(0, N, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        tl.store(Y + start + columns, tl.load(X + start + columns, columns < N).to(tl.float32) - mean, columns < N)


def _launch(x, wide):
    assert x.dtype != torch.float64
    x = x.contiguous()
    y = torch.empty_like(x)
    if y.numel():
        _centre[(x.numel() // x.shape[-1],)](x, y, x.shape[-1], wide, 1024)
    return y


def broken(x):
    return _launch(x, False)


def fixed(x):
    return _launch(x, True)


def reference(x):
    return x - x.mean(-1, keepdim=True)


def example():
    return (torch.randn(64, 1024, device="cuda", dtype=torch.bfloat16),)


def prove(op):
    (x,) = example()
    torch.testing.assert_close(op(x.repeat(2**15 + 1, 1))[-64:], op(x))
