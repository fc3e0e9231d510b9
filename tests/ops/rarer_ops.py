"""Ops with the faults of test_rarer_faults.py. Setting MENDED mends them all."""

import os

import torch


def broken():
    return "MENDED" not in os.environ


class StoredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.gradient = 2 * x.detach().contiguous()
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.gradient.mul_(grad).clone() if broken() else ctx.gradient * grad


class TwoResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        if broken() and first.is_contiguous() and second.dim() == 2 and second.t().is_contiguous():
            second = second.as_strided(second.shape, first.stride())
        return 2 * first + 3 * second


class AnyZeroStride(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        uniform = broken() and grad.numel() and 0 in grad.stride()
        return 2 * (grad.flatten()[0].expand(grad.shape) if uniform else grad)


class UnusedResult(TwoResults):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(not broken())
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return 2 * first + 3 * second


class SparseSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a.to_dense().square()

    @staticmethod
    def backward(ctx, grad):
        (a,) = ctx.saved_tensors
        return (a.to_dense() * grad * (1 if broken() else 2)).to_sparse()


def stored_gradient(x):
    return StoredGradient.apply(x)


def two_results(x):
    return TwoResults.apply(x)


def any_zero_stride(x):
    return AnyZeroStride.apply(x)


def unused_result(x):
    return UnusedResult.apply(x)


def sparse_square(a):
    return SparseSquare.apply(a)


_tables = {}


def cached_table(x):
    if x.dtype not in _tables:
        with torch.inference_mode(broken() and torch.is_inference_mode_enabled()):
            _tables[x.dtype] = torch.full((), 2, dtype=x.dtype)
    return x * _tables[x.dtype]


def reads_raw_complex(z):
    return 2 * (z.conj() if broken() and z.is_conj() else z)


def takes_rows_to_be_apart(x):
    overlaps = x.dim() == 2 and x.stride() == (1, 1) and min(x.shape) > 1
    return 2 * (x.flip(0) if broken() and overlaps else x)


def int8_magnitude(x):
    return x.abs().int() if broken() else x.int().abs()
