"""Launches the kernels of `product.cu` and `sampled.cu`. Nothing here waits for the device."""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from impl.batched import validation
from impl.cuda import Kernel, device_info

_SCALARS = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float", torch.float64: "double"}
_INDICES = {torch.int32: "int", torch.int64: "i64"}
_THREADS = 256
_BLOCK = (_THREADS, 1, 1)
_WORKSPACE_COUNTERS = 96

# The `Problem` of product.cu: what changes with each call, then what follows from the sizes.
_OPERANDS, _SIZES = struct.Struct("15q"), struct.Struct("14q")
_SAMPLED_PROBLEM = struct.Struct("18q")

TUNE = {"short": (2, 1, 6), "long": (1, 4, 4), "target": 16, "prep": 1}


class _Plan(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    sizes: bytes


def bmm_coo(indices: Tensor, values: Tensor, dense: Tensor, rows: int, coalesced: bool, deterministic: bool) -> Tensor:
    validation.check_coo(indices, values, dense, rows)
    nnz, workspace = values.numel(), None
    if not coalesced:
        # The kernel's own grouping orders a row by atomics, and counts in 32 bits.
        if deterministic or torch.are_deterministic_algorithms_enabled() or nnz >= 2**31:
            order = torch.add(indices[1], indices[0].long(), alpha=rows).argsort(stable=True)
            indices, values = indices[:, order], values[order]
        else:
            workspace = dense.new_zeros(_WORKSPACE_COUNTERS + 2 * (dense.shape[0] * rows + nnz), dtype=torch.int32)

    address, (outer, inner), dtype = indices.data_ptr(), indices.stride(), indices.dtype
    columns = address + 2 * outer * dtype.itemsize
    sparse = (address, outer, inner, columns, 0, inner, values.data_ptr(), 0, *values.stride())
    return _multiply("SortedCoo" if workspace is None else "UnsortedCoo", sparse, dtype, nnz, dense, rows, workspace)


def bmm_csr(crow: Tensor, col: Tensor, values: Tensor, dense: Tensor, rows: int, deterministic: bool) -> Tensor:
    validation.check_csr(crow, col, values, dense, rows)
    sparse = (crow.data_ptr(), *crow.stride(), col.data_ptr(), *col.stride(), values.data_ptr(), *values.stride())
    return _multiply("Csr", sparse, col.dtype, values.numel(), dense, rows, None)


def sampled_bmm(indices: Tensor, left: Tensor, right: Tensor, coalesced: bool, deterministic: bool) -> Tensor:
    validation.check_sampled(indices, left, right)
    (batch, rows, columns), nnz = left.shape, indices.shape[1]
    out = left.new_empty(nnz)
    if nnz:
        width = min(_vector_width(x.data_ptr(), x.stride(), columns, x.itemsize) for x in (left, right))
        vectors = columns // width
        lane_bits = min(5, (vectors // 4).bit_length())
        operands = (number for x in (indices, left, right) for number in (x.data_ptr(), *x.stride()))
        problem = _SAMPLED_PROBLEM.pack(*operands, out.data_ptr(), batch, rows, right.shape[1], vectors, nnz, lane_bits)
        grid = (_divide_up(nnz << lane_bits, _THREADS), 1, 1)
        _sampled_kernel(left.dtype, indices.dtype, width).launch(left.get_device(), grid, _BLOCK, problem)
    return out


def _multiply(
    kind: str, sparse: tuple[int, ...], index: torch.dtype, nnz: int, dense: Tensor, rows: int, workspace: Tensor | None
) -> Tensor:
    shape, strides, address, device = dense.shape, dense.stride(), dense.data_ptr(), dense.get_device()
    kernel, grid, sizes = _plan(kind, index, nnz, rows, shape, strides, address % 16, dense.dtype, device)
    out = dense.new_empty((shape[0], rows, shape[2]))
    operands = _OPERANDS.pack(
        *sparse, address, *strides, out.data_ptr(), 0 if workspace is None else workspace.data_ptr()
    )
    kernel.launch(device, grid, _BLOCK, operands + sizes)
    return out if shape[1] else out.zero_()


@functools.lru_cache(maxsize=1024)
def _plan(
    kind: str,
    index: torch.dtype,
    nnz: int,
    rows: int,
    shape: tuple[int, int, int],
    strides: tuple[int, ...],
    address: int,
    dtype: torch.dtype,
    device: int,
) -> _Plan:
    """Shares the work out among blocks. It sees only sizes: row lengths stay on the device."""
    (batch, depth, columns), processors = shape, device_info(device).multiprocessors
    width = _vector_width(address, strides, columns, dtype.itemsize)
    all_rows, vectors = batch * rows, columns // width
    short_rows = nnz < 2 * all_rows

    entry_blocks = min(_divide_up(nnz + 1, _THREADS * TUNE["prep"]), 4 * processors)
    row_blocks = min(_divide_up(all_rows + 1, 4 * _THREADS), 4 * processors)
    blocks = {"SortedCoo": entry_blocks, "Csr": entry_blocks + row_blocks, "UnsortedCoo": 2 * entry_blocks + row_blocks}

    # A row is long when one thread would still be on it after a full device has done all the others.
    long_row = max(512, nnz * vectors >> 16)
    probes = _divide_up(nnz, long_row) if nnz > long_row else 0
    strips = _divide_up(vectors, min(4, 32 // (width * dtype.itemsize))) or 1
    groups = min(probes, max(_divide_up(probes, _THREADS), 4 * processors // strips))

    lanes = _divide_up(vectors, TUNE["short" if short_rows else "long"][0]) or 1
    tiles_across = _divide_up(lanes, _THREADS)
    tile_lanes = _divide_up(lanes, tiles_across)
    passes = max(1, all_rows * lanes // (_THREADS * TUNE["target"] * processors))
    tile_rows = min(passes * _THREADS // tile_lanes, _THREADS)
    tiles = _divide_up(all_rows, tile_rows) * tiles_across

    multiplying = groups * strips + tiles if all_rows and vectors and depth else 0  # else it only checks the indices
    sizes = _SIZES.pack(
        *(batch, rows, depth, vectors, nnz, nnz // batch if kind == "Csr" and batch else 0),
        *(entry_blocks, row_blocks, long_row, groups, strips, tile_rows, tile_lanes, tiles_across),
    )
    return _Plan(_product_kernel(kind, dtype, index, width, short_rows), (blocks[kind] + multiplying, 1, 1), sizes)


def _vector_width(address: int, strides: tuple[int, ...], columns: int, itemsize: int) -> int:
    """The most elements, up to 16 bytes, that every row can be read in at a time."""
    if strides[2] != 1:
        return 1
    multiples = address // itemsize | strides[0] | strides[1] | columns | 16 // itemsize
    return multiples & -multiples


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


@functools.cache
def _product_kernel(kind: str, dtype: torch.dtype, index: torch.dtype, width: int, short_rows: bool) -> Kernel:
    vectors, entries, blocks = TUNE["short" if short_rows else "long"]
    defines = {
        "ROWS": kind,
        "VECTORS": vectors,
        "ENTRIES": entries,
        "BLOCKS": blocks,
        **_number_types(dtype, index, width),
    }
    return Kernel(Path(__file__).with_name("product.cu"), "product", f"{_OPERANDS.size + _SIZES.size}s", defines)


@functools.cache
def _sampled_kernel(dtype: torch.dtype, index: torch.dtype, width: int) -> Kernel:
    defines = _number_types(dtype, index, width)
    return Kernel(Path(__file__).with_name("sampled.cu"), "sampled", f"{_SAMPLED_PROBLEM.size}s", defines)


def _number_types(dtype: torch.dtype, index: torch.dtype, width: int) -> dict[str, object]:
    return {"SCALAR": _SCALARS[dtype], "INDEX": _INDICES[index], "WIDTH": width}


def kernel_variants() -> Iterator[Kernel]:
    """Every kind of operand with every dtype, and each value of the other options."""
    for number, dtype in enumerate(_SCALARS):
        for turn, kind in enumerate(("SortedCoo", "UnsortedCoo", "Csr"), number):
            width = max(1, 16 // dtype.itemsize >> turn % 3 * 2)
            yield _product_kernel(kind, dtype, validation.INDEX_DTYPES[turn % 2], width, number < 2)
        yield _sampled_kernel(dtype, validation.INDEX_DTYPES[number % 2], 16 // dtype.itemsize >> number % 2)
