"""Expands a block of a packed weight: in one kernel where there is one, and with torch's ops elsewhere."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from impl.cuda import Kernel, allocator, runs_kernels
from impl.semi_structured import tiles
from impl.semi_structured.kernels import cpu

_ALIGNMENT = 16  # bytes


def unpack(values: Tensor, metadata: Tensor, shape: tuple[int, int], rows: range, columns: range) -> Tensor:
    """A block of the dense matrix. It must start at a corner of a tile, and its rows may be padded."""
    expand = prepare(shape, rows, columns, values.dtype, values.device)
    if expand is None or values.data_ptr() % _ALIGNMENT:
        return tiles.unpack(values, metadata, shape, rows, columns)
    return expand(values, metadata)


@functools.lru_cache(maxsize=4096)
def prepare(
    shape: tuple[int, int], rows: range, columns: range, dtype: torch.dtype, device: torch.device
) -> Callable[[Tensor, Tensor], Tensor] | None:
    """A function of the values and the metadata, or None if no kernel can do it."""
    on_cpu = cpu.library(dtype) if device.type == "cpu" else None
    if not (rows and columns and (on_cpu or runs_kernels(device))):
        return None
    tile_columns = tiles.tile_columns(dtype)
    _, depth = tiles.tile_counts(*shape, dtype)
    panels, width = tiles.tile_counts(len(rows), len(columns), dtype)
    padded = panels * tiles.TILE_ROWS, width * tile_columns
    is_padded = padded != (len(rows), len(columns))
    skipped = rows.start * depth * tile_columns + columns.start * tiles.TILE_ROWS  # dense entries of earlier tiles
    values_start, metadata_start = skipped // 2 * dtype.itemsize, skipped // 8

    new_dense: Callable[[], Tensor]
    if on_cpu:
        new_dense = functools.partial(torch.empty, padded, dtype=dtype, device=device)
    else:
        new_dense = allocator(padded, dtype, device.index)
        launch = _kernel(dtype.itemsize).bind(device.index, (panels * width, 1, 1), (2 * tile_columns, 1, 1))

    def expand(values: Tensor, metadata: Tensor) -> Tensor:
        dense = new_dense()
        addresses = values.data_ptr() + values_start, metadata.data_ptr() + metadata_start, dense.data_ptr()
        if on_cpu:
            on_cpu.unpack(*addresses, panels, depth, width, torch.get_num_threads())
        else:
            launch(*addresses, depth, width)
        return dense[: len(rows), : len(columns)] if is_padded else dense

    return expand


@functools.cache
def _kernel(itemsize: int) -> Kernel:
    return Kernel(Path(__file__).with_name("unpack.cu"), "sparse_unpack", "PPPii", {"ITEMSIZE": itemsize})


def kernel_variants() -> list[Kernel]:
    return [_kernel(itemsize) for itemsize in (1, 2, 4, 8)]
