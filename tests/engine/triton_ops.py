"""Triton launchers that double a matrix: one is right, and two are not."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["width", "row_stride", "column_stride"])
def kernel(source, target, width, row_stride, column_stride, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + row * row_stride + columns * column_stride, mask=columns < width)
    tl.store(target + row * width + columns, values * 2, mask=columns < width)


def launch(x, row_stride, column_stride):
    rows, width = x.shape
    out = torch.empty(rows, width, dtype=x.dtype, device=x.device)
    if out.numel():
        kernel[rows, triton.cdiv(width, 64)](x, out, width, row_stride, column_stride, BLOCK=64)
    return out


def right(x):
    return launch(x, *x.stride())


def ignores_strides(x):
    return launch(x, x.shape[1], 1)


def reads_far_away(x):
    return launch(x, 2**40 if x.shape[1] > 64 else x.stride(0), x.stride(1))
