"""The kernel goes to the default stream, as a C++ launch that names no stream does."""

import torch
import triton
import triton.language as tl

NEEDS_GPU = True


@triton.jit
def _double(X, Y, N, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, 2 * tl.load(X + at, at < N), at < N)


def _launch(x, stream):
    x = x.contiguous()
    y = torch.empty_like(x)
    if y.numel():
        with torch.cuda.stream(stream):
            _double[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 1024)
    return y


def broken(x):
    return _launch(x, torch.cuda.default_stream())


def fixed(x):
    return _launch(x, torch.cuda.current_stream())


def reference(x):
    return 2 * x


def example():
    return (torch.randn(64, 512, device="cuda", dtype=torch.bfloat16),)


def prove(op):
    (x,) = example()
    late = torch.zeros_like(x)
    op(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        op(x)  # the first allocation on a stream would wait for the device
        torch.cuda.synchronize()
        torch.cuda._sleep(100_000_000)
        y = op(late.copy_(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(y, 2 * x)
