"""The default back end: our own kernels, on a packed form that is the same on every device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from impl.semi_structured import tiles
from impl.semi_structured.kernels.launch import linear as linear

INNER_TENSORS: tuple[str, ...] = ("packed_values", "packed_metadata")


def pack(dense: Tensor) -> list[Tensor]:
    return list(tiles.pack(dense))


def unpack(packed: Sequence[Tensor], shape: tuple[int, int], dtype: torch.dtype, rows: range, columns: range) -> Tensor:
    values, metadata = packed
    return tiles.unpack(values, metadata, shape, rows, columns)


def convert(packed: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor] | None:
    values, metadata = packed
    if tiles.tile_columns(dtype) != tiles.tile_columns(values.dtype):
        return None
    return [values.to(device, dtype, copy=True), metadata.to(device, copy=True)]


def check(packed: Sequence[Tensor], shape: tuple[int, int], dtype: torch.dtype) -> None:
    values, metadata = packed
    panels, depth = tiles.tile_counts(*shape, dtype)
    entries = panels * depth * tiles.TILE_ROWS * tiles.tile_columns(dtype)
    expected = ((entries // 2,), dtype, (entries // 8,), torch.uint8)
    got = (values.shape, values.dtype, metadata.shape, metadata.dtype)
    if got != expected or not (values.is_contiguous() and metadata.is_contiguous()):
        raise RuntimeError(f"a 2:4 weight of shape {shape} needs contiguous values and metadata {expected}, got {got}")
