"""Expands a block of a packed weight: in one kernel where there is one, and with torch's ops elsewhere."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from impl.cuda import Kernel, runs_kernels
from impl.semi_structured import tiles
from impl.semi_structured.kernels import cpu

_ALIGNMENT = 16  # bytes


def unpack(values: Tensor, metadata: Tensor, shape: tuple[int, int], rows: range, columns: range) -> Tensor:
    """A block of the dense matrix. It must start at a corner of a tile, and its rows may be padded."""
    dtype, device = values.dtype, values.device
    on_cpu = cpu.library(dtype) if device.type == "cpu" else None
    if not (rows and columns and (on_cpu or runs_kernels(device))) or values.data_ptr() % _ALIGNMENT:
        return tiles.unpack(values, metadata, shape, rows, columns)

    tile_columns = tiles.tile_columns(dtype)
    _, depth = tiles.tile_counts(*shape, dtype)
    panels, width = tiles.tile_counts(len(rows), len(columns), dtype)
    dense = values.new_empty(panels * tiles.TILE_ROWS, width * tile_columns)
    skipped = rows.start * depth * tile_columns + columns.start * tiles.TILE_ROWS  # dense entries of earlier tiles
    addresses = values.data_ptr() + skipped // 2 * dtype.itemsize, metadata.data_ptr() + skipped // 8, dense.data_ptr()
    if on_cpu:
        on_cpu.unpack(*addresses, panels, depth, width, torch.get_num_threads())
    else:
        grid, block = (panels * width, 1, 1), (2 * tile_columns, 1, 1)
        _kernel(dtype.itemsize).launch(device.index, grid, block, *addresses, depth, width)
    return dense if dense.shape == (len(rows), len(columns)) else dense[: len(rows), : len(columns)]


@functools.cache
def _kernel(itemsize: int) -> Kernel:
    return Kernel(Path(__file__).with_name("unpack.cu"), "sparse_unpack", "PPPii", {"ITEMSIZE": itemsize})


def kernel_variants() -> list[Kernel]:
    return [_kernel(itemsize) for itemsize in (1, 2, 4, 8)]
