"""Rounds the rows of an input to float8: in one kernel where there is one, and with torch's ops elsewhere."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from impl.cuda import Kernel
from impl.semi_structured.format import FLOAT8, SCALED_DTYPES, quantize_rows
from impl.semi_structured.hardware import has_product_kernel
from impl.semi_structured.kernels.launch import aligned_rows
from impl.semi_structured.kernels.variants import CUDA_TYPES

_MANY_ROWS = 512  # enough to fill a GPU with small blocks


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """What `quantize_rows` gives, for a non-empty x whose last size is a multiple of 4."""
    device = x.device
    if not has_product_kernel(device, FLOAT8):
        return quantize_rows(x)
    *batch, columns = x.shape
    rows, groups = x.numel() // columns, columns // 4
    rounded, scale = x.new_empty(*batch, columns, dtype=FLOAT8), x.new_empty(*batch, 1, dtype=torch.float32)
    stride = columns
    if not x.is_contiguous() or x.data_ptr() % 16:
        x, stride = aligned_rows(x)
    groups_each = 8 if rows >= _MANY_ROWS else 2
    warps = min(32, -(-groups // (32 * groups_each)))
    arguments = x.data_ptr(), stride // 4, rounded.data_ptr(), scale.data_ptr(), groups
    _kernel(x.dtype).launch(device.index, (rows, 1, 1), (32 * warps, 1, 1), *arguments)
    return rounded, scale


@functools.cache
def _kernel(dtype: torch.dtype) -> Kernel:
    source, defines = Path(__file__).with_name("quantize.cu"), {"SCALAR": CUDA_TYPES[dtype]}
    return Kernel(source, "sparse_quantize", "PqPPi", defines, architectures=["sm_89", "sm_90a"], overlapping=True)


def kernel_variants() -> list[Kernel]:
    return [_kernel(dtype) for dtype in SCALED_DTYPES]
