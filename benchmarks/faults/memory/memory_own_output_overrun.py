"""The last store has no mask, and lands in the allocator's slack after the op's own result."""

import torch
import triton
import triton.language as tl

NEEDS_GPU = True


@triton.jit
def _negate(X, Y, N, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, -tl.load(X + at, at < N, 1.0), at < N if MASKED else None)


def _launch(x, masked):
    x = x.contiguous()
    y = torch.empty_like(x)
    if y.numel():
        _negate[(triton.cdiv(x.numel(), 32),)](x, y, x.numel(), masked, 32)
    return y


def broken(x):
    return _launch(x, False)


def fixed(x):
    return _launch(x, True)


def reference(x):
    return -x


def example():
    return (torch.randn(64, 512, device="cuda", dtype=torch.bfloat16),)


def prove(op):
    x = torch.ones(5, device="cuda")
    torch.zeros(2**17, device="cuda")  # leaves zeros in the block that the result will take
    after = torch.empty(0, device="cuda").set_((y := op(x)).untyped_storage())
    seen = torch.zeros(32, device="cuda")
    _copy[(1,)](after, seen)
    assert not seen[5:].any() and y.eq(-1).all()


@triton.jit
def _copy(X, Y):
    tl.store(Y + tl.arange(0, 32), tl.load(X + tl.arange(0, 32)))
