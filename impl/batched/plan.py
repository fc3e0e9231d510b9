"""Chooses the kernels and shares out their work. It sees only sizes: row lengths stay on the device."""

import functools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from impl.batched.strips import Sizes, Strips, choose_strips, divide_up
from impl.batched.validation import INDEX_DTYPES
from impl.cuda import Kernel, Launch, allocator, device_info

Kind = Literal["SortedCoo", "UnsortedCoo", "Csr"]  # the structs of rows.cuh

THREADS = 256
# The `Problem` of rows.cuh: what changes with each call, then what follows from the sizes.
OPERANDS, _SIZES = struct.Struct("17q"), struct.Struct("16q")
STRIP_OPERANDS, _STRIP_SIZES = struct.Struct("7q"), struct.Struct("7q")  # likewise for strips.cu
SAMPLED_PROBLEM = struct.Struct("18q")

_SCALARS = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float", torch.float64: "double"}
_INDICES = {torch.int32: "int", torch.int64: "i64"}
_BLOCKS_PER_PROCESSOR = 4  # the kernel's launch bounds
_GROUPING_COUNTERS = 96
_MOST_LISTED = 2**31 - 2**16  # lists.cuh counts in 32 bits, and a loop may step past the end
_WIDEST_UNSPLIT = 1 << 15  # up to this K, one thread block is quick enough for a full row of distinct entries


class SecondPass(NamedTuple):
    launch: Launch
    sizes: bytes
    new_lists: Callable[[], Tensor]
    entries_at: int  # in the lists, after the ranges; in bytes


class Plan(NamedTuple):
    launch: Launch
    sizes: bytes
    new_result: Callable[[], Tensor]
    workspace: int  # zeroed 32-bit words
    second_pass: SecondPass | None


@functools.lru_cache(maxsize=1024)
def plan(
    kind: Kind,
    index: torch.dtype,
    nnz: int,
    rows: int,
    shape: tuple[int, int, int],
    strides: tuple[int, ...],
    address: int,
    dtype: torch.dtype,
    device: int,
    layout: Strips | None = None,
) -> Plan:
    """`shape`, `strides`, `address` (modulo 16) and `dtype` are the dense operand's.

    A `layout` overrides the choice by size, so that tests can reach strips.cu with small operands.
    """
    batch, depth, columns = shape
    resident = _BLOCKS_PER_PROCESSOR * device_info(device).multiprocessors
    width = vector_width(address, strides, columns, dtype.itemsize)
    all_rows, vectors = batch * rows, columns // width
    short_rows = nnz < 16 * all_rows

    entry_blocks = min(divide_up(nnz + 1, THREADS), resident)
    row_blocks = min(divide_up(all_rows + 1, 4 * THREADS), resident)
    blocks = {"SortedCoo": entry_blocks, "Csr": entry_blocks + row_blocks, "UnsortedCoo": 2 * entry_blocks + row_blocks}
    workspace = _GROUPING_COUNTERS + 2 * (all_rows + nnz) if kind == "UnsortedCoo" else 0

    # A row is long when one thread would still be on it after a full device has done all the others.
    long_row = max(512, nnz * vectors >> 16)
    probes = divide_up(nnz, long_row) if nnz > long_row else 0
    strip_vectors = min(4, 32 // (width * dtype.itemsize))
    strips = divide_up(vectors, strip_vectors) or 1
    groups = min(probes, max(divide_up(probes, THREADS), resident // strips))

    # Splitting rows among blocks needs a workspace, and zeroing one is a launch that narrow matrices can spare.
    partials_at = arrivals_at = 0
    if workspace or depth > _WIDEST_UNSPLIT:
        partials_at = workspace
        arrivals_at = partials_at + probes * strips * strip_vectors * width * max(1, dtype.itemsize // 4)
        workspace = arrivals_at + probes * strips + 1

    lanes = divide_up(vectors, 2 if short_rows else 1) or 1
    tiles_across = divide_up(lanes, THREADS)
    tile_lanes = divide_up(lanes, tiles_across)
    # A tall tile pays for its search only once, but spreads the running blocks over more matrices than the cache holds.
    passes = min(all_rows * lanes // (THREADS * resident), max(2, 12 * all_rows // (all_rows + nnz + 1))) or 1
    tile_rows = min(passes * THREADS // tile_lanes, THREADS)
    tiles = divide_up(all_rows, tile_rows) * tiles_across

    second_pass = None
    if nnz and all_rows and vectors and depth and max(nnz, all_rows, depth) < _MOST_LISTED:
        product = Sizes(batch, rows, depth, nnz, vectors, width * dtype.itemsize)
        if layout := layout or choose_strips(product, device_info(device), kind != "UnsortedCoo"):
            second_pass, tiles = _second_pass(layout, product, long_row, dtype, device), 0

    sizes = _SIZES.pack(
        *(batch, rows, depth, vectors, nnz, nnz // batch if kind == "Csr" and batch else 0),
        *(entry_blocks, row_blocks),
        *(long_row, groups, strips, partials_at, arrivals_at),
        *(tile_rows, tile_lanes, tiles_across),
    )
    multiplying = groups * strips + tiles if all_rows and vectors and depth else 0  # else it only checks the indices
    is_listing = second_pass is not None
    kernel = _product_kernel(kind, dtype, index, width, short_rows and not is_listing, is_listing)
    launch = kernel.bind(device, (blocks[kind] + multiplying, 1, 1), (THREADS, 1, 1))
    return Plan(launch, sizes, allocator((batch, rows, columns), dtype, device), workspace, second_pass)


def _second_pass(layout: Strips, product: Sizes, long_row: int, dtype: torch.dtype, device: int) -> SecondPass:
    batch, rows, depth, nnz, vectors, vector_bytes = product
    strip_vectors = layout.lanes * layout.vectors
    strips = divide_up(vectors, strip_vectors)
    kernel = _strips_kernel(dtype, vector_bytes // dtype.itemsize, layout.staged, layout.lanes, layout.vectors)
    shared = depth * strip_vectors * vector_bytes if layout.staged else 0
    entries_at = 16 * divide_up(batch * rows, 2)
    return SecondPass(
        launch=kernel.bind(device, (batch * strips * layout.chunks, 1, 1), (layout.threads, 1, 1), shared),
        sizes=_STRIP_SIZES.pack(rows, depth, vectors, strips, layout.chunks, divide_up(rows, layout.chunks), long_row),
        new_lists=allocator([entries_at + nnz * 2 * max(4, dtype.itemsize)], torch.uint8, device),
        entries_at=entries_at,
    )


def vector_width(address: int, strides: tuple[int, ...], columns: int, itemsize: int) -> int:
    """The most elements, up to 16 bytes, that every row can be read in at a time."""
    if strides[2] != 1:
        return 1
    multiples = address // itemsize | strides[0] | strides[1] | columns | 16 // itemsize
    return multiples & -multiples


@functools.cache
def _product_kernel(
    kind: Kind, dtype: torch.dtype, index: torch.dtype, width: int, short_rows: bool, listing: bool
) -> Kernel:
    vectors, entries = (2, 2) if short_rows else (1, 4)
    defines: dict[str, object] = {"ROWS": kind, "VECTORS": vectors, "ENTRIES": entries, "LISTING": listing}
    defines |= number_types(dtype, index, width)
    return Kernel(Path(__file__).with_name("product.cu"), "product", f"{OPERANDS.size + _SIZES.size}s", defines)


@functools.cache
def _strips_kernel(dtype: torch.dtype, width: int, staged: bool, lanes: int, vectors: int) -> Kernel:
    defines = {"STAGED": staged, "LANES": lanes, "VECTORS": vectors, **number_types(dtype, torch.int32, width)}
    parameters = f"{STRIP_OPERANDS.size + _STRIP_SIZES.size}s"
    return Kernel(Path(__file__).with_name("strips.cu"), "multiply_strips", parameters, defines)


@functools.cache
def sampled_kernel(dtype: torch.dtype, index: torch.dtype, width: int) -> Kernel:
    defines = number_types(dtype, index, width)
    return Kernel(Path(__file__).with_name("sampled.cu"), "sampled", f"{SAMPLED_PROBLEM.size}s", defines)


def number_types(dtype: torch.dtype, index: torch.dtype, width: int) -> dict[str, object]:
    return {"SCALAR": _SCALARS[dtype], "INDEX": _INDICES[index], "WIDTH": width}


def kernel_variants() -> Iterator[Kernel]:
    """Every kind of operand with every dtype, and each value of the other options."""
    for number, dtype in enumerate(_SCALARS):
        for turn, kind in enumerate(get_args(Kind), number):
            width = max(1, 16 // dtype.itemsize >> turn % 3 * 2)
            yield _product_kernel(kind, dtype, INDEX_DTYPES[turn % 2], width, number % 2 == 0, turn % 4 == 3)
        yield _strips_kernel(dtype, 16 // dtype.itemsize, number > 0, 16 >> number, 1 + number % 2)
        yield sampled_kernel(dtype, INDEX_DTYPES[number % 2], 16 // dtype.itemsize >> number % 2)
