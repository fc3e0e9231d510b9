"""Implementations in torch's own ops, for the CPU and for GPUs that cannot run our kernels. They are deterministic.

With the whole batch's rows in one list, the product is a weighted `embedding_bag`: vectorised, parallel over rows,
and accumulating halves in float32.
"""

import math

import torch
from torch import Tensor

from impl import compat
from impl.batched import validation

GATHERED_ELEMENTS = 1 << 18  # how much of each operand is gathered at a time


def bmm_coo(indices: Tensor, values: Tensor, dense: Tensor, rows: int, coalesced: bool, deterministic: bool) -> Tensor:
    validation.check_coo(indices, values, dense, rows)
    batch, depth, _ = dense.shape
    matrix, row, column = _checked_entries(indices, (batch, rows, depth))
    keys = torch.add(row, matrix, alpha=rows)
    table, lookups = _as_table(dense, matrix, column)
    if not coalesced:
        # Torch's radix sort takes a pass for each byte of the key.
        order = (keys.int() if batch * rows < 2**31 else keys).argsort(stable=True)
        lookups, values = lookups.index_select(0, order), values.index_select(0, order)
    elif (keys[1:] < keys[:-1]).any():
        raise ValueError("bmm: the sparse operand is marked as coalesced, but its entries are not sorted")
    offsets = torch.bincount(keys + 1, minlength=batch * rows + 1).cumsum_(0)
    return _sum_rows(table, lookups, values, offsets, (batch, rows, dense.shape[2]))


def bmm_csr(crow: Tensor, col: Tensor, values: Tensor, dense: Tensor, rows: int, deterministic: bool) -> Tensor:
    validation.check_csr(crow, col, values, dense, rows)
    (batch, depth, width), nnz = dense.shape, col.shape[1]
    check_compressed(crow, col, depth)
    matrix = torch.arange(batch, device=dense.device)[:, None]
    table, lookups = _as_table(dense, matrix, col.long())
    offsets = torch.cat(((crow[:, :-1] + matrix * nnz).flatten(), matrix.new_full((1,), batch * nnz)))
    return _sum_rows(table, lookups.flatten(), values.flatten(), offsets, (batch, rows, width))


def sampled_bmm(indices: Tensor, left: Tensor, right: Tensor, coalesced: bool, deterministic: bool) -> Tensor:
    validation.check_sampled(indices, left, right)
    batch, rows, width = left.shape
    matrix, row, column = _checked_entries(indices, (batch, rows, right.shape[1]))
    accumulator = torch.promote_types(left.dtype, torch.float32)
    out = left.new_empty(len(matrix))
    step = max(1, GATHERED_ELEMENTS // max(1, width))
    for start in range(0, len(out), step):
        part = slice(start, start + step)
        products = left[matrix[part], row[part]].to(accumulator) * right[matrix[part], column[part]]
        out[part] = products.sum(1)
    return out


def check_compressed(crow: Tensor, col: Tensor, depth: int) -> None:
    nnz = col.shape[1]
    broken = (crow[:, 0] != 0) | (crow[:, -1] != nnz) | (crow[:, 1:] < crow[:, :-1]).any(1)
    if broken.any():
        raise IndexError(
            f"bmm: crow_indices of matrix {int(broken.nonzero()[0])} are out of range: "
            f"they must rise from 0 to nnz = {nnz} and never fall"
        )
    _check_range("column", col, depth)


def _checked_entries(indices: Tensor, shape: tuple[int, int, int]) -> tuple[Tensor, ...]:
    entries = indices.long().contiguous().unbind()
    for name, index, size in zip(("batch", "row", "column"), entries, shape):
        _check_range(name, index, size)
    return entries


def _check_range(name: str, index: Tensor, size: int) -> None:
    if index.numel():
        lowest, highest = map(int, index.aminmax())
        if lowest < 0 or highest >= size:
            raise IndexError(f"bmm: {name} index {lowest if lowest < 0 else highest} is out of range for size {size}")


def _as_table(dense: Tensor, matrix: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    """A 2-D tensor that holds every row of `dense` whatever its strides, and where `dense[matrix, row]` is in it."""
    if dense.stride(2) > 1 and row.numel() >= dense.shape[0] * dense.shape[1]:
        dense = dense.contiguous()  # strided rows take a scalar loop, which by now costs more than a copy
    (batch, depth, width), (matrix_stride, row_stride, column_stride) = dense.shape, dense.stride()
    stride = math.gcd(matrix_stride, row_stride) or 1
    matrix_step, row_step = matrix_stride // stride, row_stride // stride
    length = (batch - 1) * matrix_step + (depth - 1) * row_step + 1 if dense.numel() else 0
    table = dense.as_strided((length, width), (stride, column_stride))
    return table, torch.add(row if row_step == 1 else row * row_step, matrix, alpha=matrix_step)


def _sum_rows(table: Tensor, lookups: Tensor, values: Tensor, offsets: Tensor, shape: tuple[int, int, int]) -> Tensor:
    if not (table.numel() and lookups.numel()):
        return table.new_zeros(shape)
    sums, *_ = compat.embedding_bag_forward(
        table.detach(), lookups, offsets, per_sample_weights=values.contiguous(), include_last_offset=True
    )
    return sums.view(shape)
