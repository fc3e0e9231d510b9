"""What the operators demand of their arguments' metadata. Real and fake implementations both call these."""

import torch
from torch import Tensor

VALUE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32)


def check_coo(indices: Tensor, values: Tensor, dense: Tensor, rows: int) -> None:
    _check_operands(indices, values, dense, rows)
    if values.ndim != 1 or indices.shape != (3, values.numel()):
        raise ValueError(
            "bmm: COO indices must have shape (3, nnz) and values (nnz,), with no dense dimensions, "
            f"got {tuple(indices.shape)} and {tuple(values.shape)}"
        )


def check_csr(crow_indices: Tensor, col_indices: Tensor, values: Tensor, dense: Tensor, rows: int) -> None:
    _check_operands(col_indices, values, dense, rows)
    _check_compressed(crow_indices, col_indices, dense, rows)
    if values.shape != col_indices.shape:
        raise ValueError(
            f"bmm: CSR values must have the shape of col_indices, {tuple(col_indices.shape)}, got {tuple(values.shape)}"
        )


def check_bsr(crow_indices: Tensor, col_indices: Tensor, values: Tensor, dense: Tensor, rows: int) -> None:
    _check_operands(col_indices, values, dense, rows)
    if values.ndim != 4 or values.shape[:2] != col_indices.shape:
        raise ValueError(
            "bmm: BSR col_indices must have shape (B, nnz) and values (B, nnz, height, width), with no dense "
            f"dimensions, got {tuple(col_indices.shape)} and {tuple(values.shape)}"
        )
    _check_block_size(values.shape[2], values.shape[3], rows, dense.shape[1])
    _check_compressed(crow_indices, col_indices, dense, rows // values.shape[2])


def check_sampled(indices: Tensor, left: Tensor, right: Tensor) -> None:
    _check_operands(indices, left, right, 0)
    if indices.ndim != 2 or indices.shape[0] != 3 or left.ndim != 3 or left.shape[::2] != right.shape[::2]:
        raise ValueError(
            "sampled_bmm: expected shapes (3, nnz), (B, M, N) and (B, K, N), "
            f"got {tuple(indices.shape)}, {tuple(left.shape)} and {tuple(right.shape)}"
        )


def check_sampled_bsr(
    crow_indices: Tensor, col_indices: Tensor, left: Tensor, right: Tensor, height: int, width: int
) -> None:
    _check_operands(col_indices, left, right, 0)
    if left.ndim != 3 or left.shape[::2] != right.shape[::2]:
        raise ValueError(
            f"sampled_bsr: expected shapes (B, M, N) and (B, K, N), got {tuple(left.shape)} and {tuple(right.shape)}"
        )
    _check_block_size(height, width, left.shape[1], right.shape[1])
    _check_compressed(crow_indices, col_indices, left, left.shape[1] // height)


def _check_block_size(height: int, width: int, rows: int, depth: int) -> None:
    if height < 1 or width < 1 or rows % height or depth % width:
        raise ValueError(f"bmm: blocks of shape {(height, width)} do not tile a matrix of shape {(rows, depth)}")


def _check_compressed(crow_indices: Tensor, col_indices: Tensor, dense: Tensor, rows: int) -> None:
    if crow_indices.dtype != col_indices.dtype:
        raise TypeError(f"bmm: the indices must share a dtype, got {crow_indices.dtype} and {col_indices.dtype}")
    if crow_indices.device != dense.device:
        raise ValueError(f"bmm: crow_indices are on device {crow_indices.device}, but dense is on {dense.device}")
    batch, shape = dense.shape[0], col_indices.shape
    if crow_indices.shape != (batch, rows + 1) or len(shape) != 2 or shape[0] != batch:
        raise ValueError(
            f"bmm: crow_indices must have shape ({batch}, {rows + 1}) and col_indices ({batch}, nnz), "
            f"got {tuple(crow_indices.shape)} and {tuple(shape)}"
        )


def _check_operands(indices: Tensor, values: Tensor, dense: Tensor, rows: int) -> None:
    dtype, device = dense.dtype, dense.device
    if values.dtype is not dtype:
        raise TypeError(f"bmm: the operands must share a dtype, got {values.dtype} and {dtype}")
    if dtype not in VALUE_DTYPES:
        raise TypeError(f"bmm: the dtype must be float16, bfloat16, float32 or float64, got {dtype}")
    if indices.dtype not in INDEX_DTYPES:
        raise TypeError(f"bmm: the dtype of indices must be int32 or int64, got {indices.dtype}")
    if values.device != device or indices.device != device:
        raise ValueError(
            f"bmm: the operands must share a device, got indices on {indices.device}, values on {values.device} "
            f"and dense on {device}"
        )
    if dense.ndim != 3:
        raise ValueError(f"bmm: dense must have shape (B, K, N), got {tuple(dense.shape)}")
    if rows < 0:
        raise ValueError(f"bmm: the number of rows must not be negative, got {rows}")
