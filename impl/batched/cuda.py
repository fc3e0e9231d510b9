"""Launches the kernels of `product.cu`, `strips.cu` and `sampled.cu`. Nothing here waits for the device.

On a GPU that cannot run them, the code for the CPU runs there instead.
"""

import torch
from torch import Tensor

from impl.batched import cpu, validation
from impl.batched.plan import (
    OPERANDS,
    SAMPLED_PROBLEM,
    STRIP_OPERANDS,
    THREADS,
    Kind,
    plan,
    sampled_kernel,
    vector_width,
)
from impl.batched.strips import Strips, divide_up
from impl.cuda import runs_kernels

_BLOCK = (THREADS, 1, 1)
_READS_WORTH_A_LAUNCH = 1 << 22


def bmm_coo(
    indices: Tensor,
    values: Tensor,
    dense: Tensor,
    rows: int,
    coalesced: bool,
    deterministic: bool,
    strips: Strips | None = None,
) -> Tensor:
    if not runs_kernels(dense.device):
        return cpu.bmm_coo(indices, values, dense, rows, coalesced, deterministic)
    validation.check_coo(indices, values, dense, rows)
    nnz = values.numel()
    # The kernel's own grouping orders a row by atomics, and counts in 32 bits.
    if not coalesced and (deterministic or torch.are_deterministic_algorithms_enabled() or nnz >= 2**31):
        order = torch.add(indices[1], indices[0].long(), alpha=rows).argsort(stable=True)
        indices, values, coalesced = indices[:, order], values[order], True

    address, (outer, inner), dtype = indices.data_ptr(), indices.stride(), indices.dtype
    columns = address + 2 * outer * dtype.itemsize
    sparse = (address, outer, inner, columns, 0, inner, values.data_ptr(), 0, *values.stride())
    return _multiply("SortedCoo" if coalesced else "UnsortedCoo", sparse, dtype, nnz, dense, rows, strips)


def bmm_csr(
    crow: Tensor,
    col: Tensor,
    values: Tensor,
    dense: Tensor,
    rows: int,
    deterministic: bool,
    strips: Strips | None = None,
) -> Tensor:
    if not runs_kernels(dense.device):
        return cpu.bmm_csr(crow, col, values, dense, rows, deterministic)
    validation.check_csr(crow, col, values, dense, rows)
    sparse = (crow.data_ptr(), *crow.stride(), col.data_ptr(), *col.stride(), values.data_ptr(), *values.stride())
    return _multiply("Csr", sparse, col.dtype, values.numel(), dense, rows, strips)


def sampled_bmm(indices: Tensor, left: Tensor, right: Tensor, coalesced: bool, deterministic: bool) -> Tensor:
    if not runs_kernels(left.device):
        return cpu.sampled_bmm(indices, left, right, coalesced, deterministic)
    validation.check_sampled(indices, left, right)
    (batch, rows, columns), nnz = left.shape, indices.shape[1]
    out = left.new_empty(nnz)
    if nnz:
        width = min(vector_width(x.data_ptr(), x.stride(), columns, x.itemsize) for x in (left, right))
        vectors = columns // width
        lane_bits = min(5, (vectors // 4).bit_length())
        operands = (number for x in (indices, left, right) for number in (x.data_ptr(), *x.stride()))
        problem = SAMPLED_PROBLEM.pack(*operands, out.data_ptr(), batch, rows, right.shape[1], vectors, nnz, lane_bits)
        grid = (divide_up(nnz << lane_bits, THREADS), 1, 1)
        sampled_kernel(left.dtype, indices.dtype, width).launch(left.get_device(), grid, _BLOCK, problem)
    return out


def _multiply(
    kind: Kind, sparse: tuple[int, ...], index: torch.dtype, nnz: int, dense: Tensor, rows: int, strips: Strips | None
) -> Tensor:
    shape, strides = dense.shape, dense.stride()
    # A strided row is read an element at a time. Once each is read twice on average, a copy costs less.
    if strides[2] > 1 and nnz >= 2 * shape[0] * shape[1] and nnz * shape[2] >= _READS_WORTH_A_LAUNCH:
        dense = dense.contiguous()
        strides = dense.stride()
    address, device = dense.data_ptr(), dense.get_device()
    launch, sizes, new_result, words, second = plan(
        kind, index, nnz, rows, shape, strides, address % 16, dense.dtype, device, strips
    )
    out = new_result()
    operands = (address, *strides, out.data_ptr())
    workspace = dense.new_zeros(words, dtype=torch.int32) if words else None
    workspace_address = 0 if workspace is None else workspace.data_ptr()
    if second is None:
        launch(OPERANDS.pack(*sparse, *operands, workspace_address, 0, 0) + sizes)
        return out if shape[1] else out.zero_()
    lists = second.new_lists()
    ranges_and_entries = lists.data_ptr(), lists.data_ptr() + second.entries_at
    launch(OPERANDS.pack(*sparse, *operands, workspace_address, *ranges_and_entries) + sizes)
    second.launch(STRIP_OPERANDS.pack(*operands, *ranges_and_entries) + second.sizes)
    return out
