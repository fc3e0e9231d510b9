"""The packed form that our kernels read: one copy serves `mma.sp` and `wgmma.sp`.

The matrix is padded to whole tiles of 64 rows by 64 columns (128 for one-byte values). A row of tiles is a *panel*;
panels follow one another, so a kernel streams each from consecutive addresses. A tile has four *strips* of 16 rows.

A tensor core gives one thread the results of its rows g and g + 8. We put the strip's rows 2g and 2g + 1 there,
so that the thread holds two neighbours of the output and stores them at once, with no transpose.

Values lie in blocks of 8 rows by 16 bytes, which `ldmatrix` and `wgmma` both read without bank conflicts.
Metadata lies in the order of the threads that hand it to the tensor core. A tile takes two instructions (*steps*).
kernels/tiles.h gives the same order as formulas.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from impl.semi_structured.format import LEADING_PAIR, compress, expand, join_nibbles, movable, split_nibbles

TILE_ROWS = 64


class _Order(NamedTuple):
    """A rearrangement of the entries of a tile: how its columns split into axes, and the axes' stored order."""

    columns: dict[str, int]
    stored: str

    def axes(self, panels: int, depth: int) -> dict[str, int]:
        return {"panel": panels, "strip": 4, "pair": 8, "parity": 2, "tile": depth, **self.columns}

    def apply(self, matrix: Tensor, panels: int, depth: int) -> Tensor:
        axes = self.axes(panels, depth)
        stored = [list(axes).index(name) for name in self.stored.split()]
        return matrix.reshape(*axes.values()).permute(stored).flatten()

    def undo(self, flat: Tensor, panels: int, depth: int, some_panels: slice, some_tiles: slice) -> Tensor:
        axes, stored = self.axes(panels, depth), self.stored.split()
        block = flat.view([axes[name] for name in stored])[some_panels, some_tiles]
        return block.permute([stored.index(name) for name in axes]).flatten(4).flatten(0, 3)


_VALUES = "panel tile strip parity block pair value"
_FLOAT_ORDERS = (
    _Order({"block": 4, "value": 8}, _VALUES),
    _Order({"step": 2, "half": 2, "byte": 2}, "panel tile strip pair step half parity byte"),
)
_BYTE_ORDERS = (
    _Order({"block": 4, "value": 16}, _VALUES),
    _Order({"step": 2, "half": 2, "byte": 4}, "panel tile strip pair half parity step byte"),
)


def tile_columns(dtype: torch.dtype) -> int:
    return 128 if dtype.itemsize == 1 else 64


def tile_counts(rows: int, columns: int, dtype: torch.dtype) -> tuple[int, int]:
    """The number of panels, and of tiles in each."""
    return -(-rows // TILE_ROWS), -(-columns // tile_columns(dtype))


def pack(dense: Tensor) -> tuple[Tensor, Tensor]:
    """A 2:4 matrix -> flat values and flat uint8 metadata."""
    values, positions = compress(dense)
    return arrange(values, join_nibbles(positions))


def arrange(values: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Packs the kept values (N, K/2) and their positions, two groups to a byte."""
    rows, dtype = len(values), values.dtype
    panels, depth = tile_counts(rows, 2 * values.shape[1], dtype)
    extra_rows, columns = panels * TILE_ROWS - rows, depth * tile_columns(dtype)
    values = pad(movable(values), (0, columns // 2 - values.shape[1], 0, extra_rows))
    positions = pad(positions, (0, columns // 8 - positions.shape[1], 0, extra_rows), value=0x11 * LEADING_PAIR)
    value_order, metadata_order = _orders(dtype)
    return value_order.apply(values, panels, depth).view(dtype), metadata_order.apply(positions, panels, depth)


def by_rows(values: Tensor, metadata: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The inverse of `arrange`."""
    (rows, columns), counts = shape, tile_counts(*shape, values.dtype)
    value_order, metadata_order = _orders(values.dtype)
    kept = value_order.undo(values, *counts, slice(None), slice(None))[:rows, : columns // 2]
    positions = metadata_order.undo(metadata, *counts, slice(None), slice(None))[:rows, : -(-columns // 8)]
    return kept.contiguous(), positions.contiguous()


def unpack(values: Tensor, metadata: Tensor, shape: tuple[int, int], rows: range, columns: range) -> Tensor:
    """A block of the dense matrix. It must start at a corner of a tile."""
    counts, width = tile_counts(*shape, values.dtype), tile_columns(values.dtype)
    panel_stop, tile_stop = tile_counts(rows.stop, columns.stop, values.dtype)
    block = slice(rows.start // TILE_ROWS, panel_stop), slice(columns.start // width, tile_stop)
    value_order, metadata_order = _orders(values.dtype)
    positions = split_nibbles(metadata_order.undo(metadata, *counts, *block))
    return expand(value_order.undo(values, *counts, *block), positions)[: len(rows), : len(columns)]


def _orders(dtype: torch.dtype) -> tuple[_Order, _Order]:
    return _BYTE_ORDERS if dtype.itemsize == 1 else _FLOAT_ORDERS
