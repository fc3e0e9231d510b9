"""The default back end: our own kernels, on a packed form that is the same on every device."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from impl.cuda import device_info
from impl.semi_structured import tiles
from impl.semi_structured.epilogue import Product, finish
from impl.semi_structured.hardware import has_product_kernel
from impl.semi_structured.kernels import cpu, launch, plan
from impl.semi_structured.kernels.unpack import unpack as unpack_block

INNER_TENSORS: tuple[str, ...] = ("packed_values", "packed_metadata")


def pack(dense: Tensor) -> list[Tensor]:
    return list(tiles.pack(dense))


def unpack(packed: Sequence[Tensor], shape: tuple[int, int], dtype: torch.dtype, rows: range, columns: range) -> Tensor:
    values, metadata = packed
    return unpack_block(values, metadata, shape, rows, columns)


def to_stored(packed: Sequence[Tensor], shape: tuple[int, int], dtype: torch.dtype) -> dict[str, Tensor]:
    values, positions = tiles.by_rows(packed[0], packed[1], shape)
    return {"values": values, "positions": positions}


def from_stored(stored: dict[str, Tensor]) -> list[Tensor]:
    return list(tiles.arrange(stored["values"], stored["positions"]))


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


def prepare(x_shape: torch.Size, features: int, dtype: torch.dtype, device: torch.device) -> Product | None:
    if has_product_kernel(device, dtype):
        return launch.prepare(x_shape, features, dtype, device)
    if cpu.can_multiply(x_shape[:-1].numel(), dtype, device):
        return functools.partial(_on_cpu, features)
    return None


def prepare_transposed(x_shape: torch.Size, features: int, dtype: torch.dtype, device: torch.device) -> Product | None:
    if has_product_kernel(device, dtype) and plan.transposes(x_shape[:-1].numel(), dtype, device_info(device.index)):
        return launch.prepare(x_shape, features, dtype, device, transposed=True)
    return None


def _on_cpu(
    features: int,
    x: Tensor,
    values: Tensor,
    metadata: Tensor,
    bias: Tensor | None,
    activation: str | None,
    alpha: float,
) -> Tensor:
    return finish(cpu.multiply(x, values, metadata, features), bias, activation, alpha).to(x.dtype)
