"""Triton launchers that double a matrix: one is right, and two are not."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count", "width", "row_stride", "column_stride"])
def kernel(source, target, count, width, row_stride, column_stride, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + places // width * row_stride + places % width * column_stride, mask=places < count)
    tl.store(target + places, values * 2, mask=places < count)


def launch(x, row_stride, column_stride):
    rows, width = x.shape
    out = torch.empty(rows, width, dtype=x.dtype, device=x.device)
    if count := out.numel():
        kernel[(triton.cdiv(count, 256),)](x, out, count, width, row_stride, column_stride, BLOCK=256)
    return out


def right(x):
    return launch(x, *x.stride())


def ignores_strides(x):
    return launch(x, x.shape[1], 1)


def reads_far_away(x):
    return launch(x, 2**40 if x.shape[1] > 64 else x.stride(0), x.stride(1))
