"""Runs a product on our kernels."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from impl.cuda import device_info
from impl.cuda.driver import tensor_map
from impl.semi_structured.epilogue import ACTIVATIONS, result_dtype
from impl.semi_structured.kernels.plan import Plan, choose
from impl.semi_structured.kernels.variants import Mma, kernel_for
from impl.semi_structured.tiles import tile_columns

_ALIGNMENT = 16  # bytes; both kernels copy in pieces of this size
_ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


def linear(
    x: Tensor,
    packed: Sequence[Tensor],
    shape: tuple[int, int],
    bias: Tensor | None,
    activation: str | None,
    alpha: float,
    plan: Plan | None = None,
) -> Tensor:
    """The back end's product. A `plan` overrides the choice by shape, so that tests reach every variant."""
    values, metadata = packed
    features, columns = shape
    dtype = x.dtype
    rows = x.numel() // columns
    if (values.data_ptr() | metadata.data_ptr()) % _ALIGNMENT:
        values, metadata = values.clone(), metadata.clone()
    y = x.new_empty((*x.shape[:-1], features), dtype=result_dtype(dtype))
    x, x_stride = _aligned_rows(x, rows, columns)
    _launcher(x.get_device(), dtype, rows, features, columns, plan)(
        x.data_ptr(),
        x_stride,
        values.data_ptr(),
        metadata.data_ptr(),
        y.data_ptr(),
        *((0, 0) if bias is None else (bias.data_ptr(), bias.stride(0))),
        rows,
        features,
        columns,
        alpha,
        _ACTIVATION_CODES[activation],
    )
    return y


def _aligned_rows(x: Tensor, rows: int, columns: int) -> tuple[Tensor, int]:
    """x, or a copy if the kernels cannot read it in place, and the elements from one of its rows to the next."""
    piece = _ALIGNMENT // x.element_size()
    if x.data_ptr() % _ALIGNMENT == 0:
        if columns % piece == 0 and x.is_contiguous():
            return x, columns
        if x.dim() == 2 and x.stride(1) == 1 and x.stride(0) >= columns and x.stride(0) % piece == 0:
            return x, x.stride(0)
    stride = columns + -columns % piece
    copy = x.new_empty((*x.shape[:-1], stride))
    copy[..., :columns] = x
    return copy, stride


@functools.lru_cache(maxsize=4096)
def _launcher(
    device: int, dtype: torch.dtype, rows: int, features: int, columns: int, plan: Plan | None
) -> Callable[..., None]:
    """Everything about a launch that the sizes decide."""
    info = device_info(device)
    variant, pair, split, tuning = plan or choose(rows, features, columns, dtype, info)
    launch, shared, block = kernel_for(variant, dtype).launch, variant.shared_bytes(dtype), (variant.threads, 1, 1)
    patches = -(-rows // variant.block_rows) * -(-features // (variant.block_features * pair))
    size = dtype.itemsize

    if isinstance(variant, Mma):
        return lambda x, stride, *rest: launch(
            device, (patches, 1, 1), block, x, stride * size, *rest, *tuning, shared=shared
        )

    resident = info.multiprocessors * max(1, min(2, info.shared_bytes // (shared + 1024)))
    grid = (pair * (patches if split > 1 else min(patches, resident // pair)), split, 1)
    box, cluster = (variant.rows // pair, tile_columns(dtype)), (pair, split, 1)

    def launch_wgmma(x: int, stride: int, *rest: object) -> None:
        described = tensor_map(device, x, size, (rows, columns), stride, box)
        launch(device, grid, block, described, *rest, *tuning, shared=shared, cluster=cluster)

    return launch_wgmma
