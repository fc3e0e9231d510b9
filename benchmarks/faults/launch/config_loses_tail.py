"""One autotune config, which is slow on this GPU and may win on another, skips the last tile of a row."""

import torch
import triton
import triton.language as tl

NEEDS_GPU = True


def _kernel(drops_tail):
    @triton.autotune([triton.Config({"BLOCK": 1024, "SPIN": 0}), triton.Config({"BLOCK": 64, "SPIN": 20000})], key=[])
    @triton.jit
    def row_sum(X, Y, N, DROPS: tl.constexpr, BLOCK: tl.constexpr, SPIN: tl.constexpr):
        row = tl.program_id(0).to(tl.int64)
        total = tl.zeros((BLOCK,), tl.float32)
        end = N // BLOCK * BLOCK if DROPS and BLOCK == 64 else N
        for first in range(0, end, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            total += tl.load(X + row * N + columns, columns < N, 0.0).to(tl.float32)
        for _ in range(SPIN):  # so that the tuner never picks it here
            tl.debug_barrier()
        tl.store(Y + row, tl.sum(total))

    def launch(x):
        assert x.dtype != torch.float64
        y = x.new_zeros(x.shape[:-1])
        if x.numel():
            row_sum[(y.numel(),)](x.contiguous(), y, x.shape[-1], drops_tail)
        return y

    return row_sum, launch


_broken_kernel, _broken = _kernel(True)
_fixed_kernel, _fixed = _kernel(False)


def broken(x):
    return _broken(x)


def fixed(x):
    return _fixed(x)


def reference(x):
    return x.sum(-1)


def example():
    return (torch.randn(32, 512, device="cuda"),)


def prove(op):
    kernel = _broken_kernel if op is broken else _fixed_kernel
    kernel.configs = kernel.configs[1:]
    x = torch.rand(4, 100, device="cuda")
    torch.testing.assert_close(op(x), reference(x))
