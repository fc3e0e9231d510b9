"""Runs a product on our CUDA kernels."""

import functools

import torch
from torch import Tensor

from impl.cuda import DeviceInfo, allocator, device_info
from impl.cuda.driver import tensor_map
from impl.semi_structured.epilogue import ACTIVATIONS, Product, Scales, result_dtype
from impl.semi_structured.format import FLOAT8
from impl.semi_structured.kernels.plan import Plan, choose, patch_count
from impl.semi_structured.kernels.variants import BOX_ROWS, Wgmma, kernel_for
from impl.semi_structured.tiles import TILE_ROWS, tile_columns

_ALIGNMENT = 16  # bytes; both kernels copy in pieces of this size
_BAND_FEATURES = 2048  # about as many as the rows that one wave of large patches covers
_MAX_SIZE = 2**31 - 1024  # each size is an int in the kernels, though offsets are not
_ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
_NO_SCALES = (0, 0, 0, 0)


@functools.lru_cache(maxsize=4096)
def prepare(
    x_shape: torch.Size,
    features: int,
    dtype: torch.dtype,
    device: torch.device,
    plan: Plan | None = None,
    out_dtype: torch.dtype | None = None,
    transposed: bool = False,
    fast_accum: bool = False,
) -> Product:
    """Works out all that the sizes decide, and returns a function of x, values, metadata, bias, activation and alpha.

    For float8 the function also takes the scales, and `out_dtype` must be given. If `transposed`, it gives `x @ W`.
    With `fast_accum`, float8 sums stay in the tensor cores.
    A `plan` overrides the choice by shape, so that tests can reach every variant.
    The function writes to `out` if it is given one, which must be contiguous and aligned.
    """
    rows, columns, index, size = x_shape[:-1].numel(), x_shape[-1], device.index, dtype.itemsize
    if max(rows, features, columns) > _MAX_SIZE:
        raise RuntimeError(f"each size of a 2:4 product is limited to {_MAX_SIZE}, got {rows} x {columns} x {features}")
    promotes = dtype == FLOAT8 and not fast_accum
    plan = plan or choose(rows, features, columns, dtype, device_info(index), transposed, promotes)
    variant, pair = plan.variant, 2 if plan.paired else 1
    y_dtype = out_dtype or result_dtype(dtype)
    new_y = allocator((*x_shape[:-1], features), y_dtype, index)
    grid, block = _grid(plan, rows, features, dtype, device_info(index)), (variant.threads, 1, 1)
    shared, cluster = variant.shared_bytes(dtype), (pair, plan.split, 1)
    launch = kernel_for(variant, dtype, y_dtype, transposed, promotes).bind(index, grid, block, shared, cluster)
    band = _BAND_FEATURES // (pair * variant.block_features)
    box = (min(rows, variant.block_rows // pair), tile_columns(dtype))
    has_whole_pieces, is_wgmma = columns * size % _ALIGNMENT == 0, isinstance(variant, Wgmma)
    has_outbox = isinstance(variant, Wgmma) and variant.boxes > 0 and y_dtype.itemsize == 2 and features % 8 == 0
    y_layout = (1, rows, features), (0, features), (BOX_ROWS, TILE_ROWS)

    def product(
        x: Tensor,
        values: Tensor,
        metadata: Tensor,
        bias: Tensor | None,
        activation: str | None,
        alpha: float,
        scales: Scales | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        values_address, metadata_address = values.data_ptr(), metadata.data_ptr()
        if (values_address | metadata_address) % _ALIGNMENT:
            return product(x, values.clone(), metadata.clone(), bias, activation, alpha, scales, out)
        x_address, stride = x.data_ptr(), columns
        if not (has_whole_pieces and x.is_contiguous()) or x_address % _ALIGNMENT:
            x, stride = aligned_rows(x)
            x_address = x.data_ptr()
        y = new_y() if out is None else out
        bias_address, bias_stride = (0, 0) if bias is None else (bias.data_ptr(), bias.stride()[0])
        tensors = (values_address, metadata_address, y.data_ptr(), bias_address, bias_stride)
        scaling = _NO_SCALES
        if scales:
            x_scale, weight_scale = scales[0].contiguous(), scales[1].contiguous()
            scaling = x_scale.data_ptr(), weight_scale.data_ptr(), x_scale.numel() > 1, weight_scale.numel() > 1
        scalars = (rows, features, columns, alpha, _ACTIVATION_CODES[activation], *scaling)
        if is_wgmma:
            x_boxes = tensor_map(index, x_address, size, (1, rows, columns), (0, stride), box)
            y_boxes = tensor_map(index, y.data_ptr(), 2, *y_layout) if has_outbox else b""
            launch(x_boxes, *tensors, *scalars, band, y_boxes)
        else:
            launch(x_address, stride * size, *tensors, *scalars)
        return y

    return product


def _grid(plan: Plan, rows: int, features: int, dtype: torch.dtype, device: DeviceInfo) -> tuple[int, int, int]:
    blocks = patch_count(plan.variant, rows, features)
    if isinstance(plan.variant, Wgmma) and plan.split == 1:  # persistent: as many blocks as are resident at once
        blocks = min(blocks, device.multiprocessors * plan.variant.resident(dtype))
    return (max(2, blocks - blocks % 2) if plan.paired else blocks), plan.split, 1


def aligned_rows(x: Tensor) -> tuple[Tensor, int]:
    """x, or a copy if the kernels cannot read it in place, and the elements from one of its rows to the next."""
    columns, piece = x.shape[-1], _ALIGNMENT // x.element_size()
    x = x if x.dim() == 2 else x.reshape(-1, columns)
    row_stride, column_stride = x.stride()
    if column_stride == 1 and row_stride >= columns and row_stride % piece == 0 and x.data_ptr() % _ALIGNMENT == 0:
        return x, row_stride
    copy = x.new_empty((len(x), columns + -columns % piece))
    copy[:, :columns] = x
    return copy, copy.shape[1]
