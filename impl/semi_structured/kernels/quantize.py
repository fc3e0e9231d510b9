"""Rounds the rows of an input to float8: in one kernel where there is one, and with torch's ops elsewhere."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from impl.cuda import Kernel, allocator
from impl.semi_structured.format import FLOAT8, SCALED_DTYPES, quantize_rows
from impl.semi_structured.hardware import has_product_kernel
from impl.semi_structured.kernels.launch import aligned_rows
from impl.semi_structured.kernels.variants import CUDA_TYPES

_MANY_ROWS = 512  # enough to fill a GPU with small blocks


def prepare(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """A function that gives what `quantize_rows` gives, for a non-empty x whose last size is a multiple of 4."""
    if not has_product_kernel(device, FLOAT8):
        return quantize_rows
    rows, columns = shape[:-1].numel(), shape[-1]
    groups = columns // 4
    groups_each = 8 if rows >= _MANY_ROWS else 2
    warps = min(32, -(-groups // (32 * groups_each)))
    launch = _kernel(dtype).bind(device.index, (rows, 1, 1), (32 * warps, 1, 1))
    new_rounded = allocator(shape, FLOAT8, device.index)
    new_scale = allocator((*shape[:-1], 1), torch.float32, device.index)

    def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
        stride = columns
        if not x.is_contiguous() or x.data_ptr() % 16:
            x, stride = aligned_rows(x)
        rounded, scale = new_rounded(), new_scale()
        launch(x.data_ptr(), stride // 4, rounded.data_ptr(), scale.data_ptr(), groups)
        return rounded, scale

    return quantize


@functools.cache
def _kernel(dtype: torch.dtype) -> Kernel:
    source, defines = Path(__file__).with_name("quantize.cu"), {"SCALAR": CUDA_TYPES[dtype]}
    return Kernel(source, "sparse_quantize", "PqPPi", defines, architectures=["sm_89", "sm_90a"], overlapping=True)


def kernel_variants() -> list[Kernel]:
    return [_kernel(dtype) for dtype in SCALED_DTYPES]
