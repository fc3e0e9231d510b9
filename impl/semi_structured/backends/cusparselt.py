"""NVIDIA's cuSPARSELt, through torch's binding.

Its packed form is private to the library and to a GPU. Where the library cannot multiply (on the CPU, or in
float32), the one inner tensor holds the bytes of our own tiles instead, so a weight keeps its back end as it moves.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from impl import compat
from impl.semi_structured import tiles
from impl.semi_structured.backends import native
from impl.semi_structured.epilogue import Product, finish, result_dtype
from impl.semi_structured.format import FLOAT8, compress, expand, join_nibbles, split_nibbles
from impl.semi_structured.hardware import has_sparse_cores

INNER_TENSORS: tuple[str, ...] = ("compressed",)

_WEIGHT_MULTIPLE = 128  # satisfies the library for every dtype
_ROW_MULTIPLE = 32
_IDENTITY_ROWS = 2048
_MOST_ROWS = 2**20  # for one call of the library, which refuses more than 2,097,120
_MOST_ENTRIES = 2**30  # likewise, which bounds the padded copies


def pack(dense: Tensor) -> list[Tensor]:
    if dense.dtype == FLOAT8:
        raise ValueError(f"a 2:4 weight of dtype {FLOAT8} needs the default back end, 'native'")
    if not _uses_library(dense.device, dense.dtype, dense.numel()):
        values, metadata = tiles.pack(dense)
        return [torch.cat((values.view(torch.uint8), metadata))]
    if not torch.backends.cusparselt.is_available():
        raise RuntimeError("this build of torch has no cuSPARSELt; use the default back end, 'native'")
    rows, columns = dense.shape
    padded = pad(dense, (0, -columns % _WEIGHT_MULTIPLE, 0, -rows % _WEIGHT_MULTIPLE)).contiguous()
    with torch.cuda.device(dense.device):
        return [compat.cusparselt_compress(padded).view(torch.uint8).flatten()]


def unpack(packed: Sequence[Tensor], shape: tuple[int, int], dtype: torch.dtype, rows: range, columns: range) -> Tensor:
    (compressed,) = packed
    if not _uses_library(compressed.device, dtype, shape[0] * shape[1]):
        value_bytes = _tile_entries(shape, dtype) // 2 * dtype.itemsize
        return native.unpack(
            (compressed[:value_bytes].view(dtype), compressed[value_bytes:]), shape, dtype, rows, columns
        )
    blocks = [
        _read_columns(compressed, shape, dtype, columns[start : start + _IDENTITY_ROWS])
        for start in range(0, len(columns), _IDENTITY_ROWS)
    ]
    return torch.cat(blocks).t()[rows.start : rows.stop]


def to_stored(packed: Sequence[Tensor], shape: tuple[int, int], dtype: torch.dtype) -> dict[str, Tensor]:
    values, positions = compress(unpack(packed, shape, dtype, range(shape[0]), range(shape[1])))
    return {"values": values, "positions": join_nibbles(positions)}


def from_stored(stored: dict[str, Tensor]) -> list[Tensor]:
    """The library packs only from a dense matrix."""
    values = stored["values"]
    return pack(expand(values, split_nibbles(stored["positions"])[:, : values.shape[1] // 2]))


def convert(packed: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor] | None:
    return None


def check(packed: Sequence[Tensor], shape: tuple[int, int], dtype: torch.dtype) -> None:
    (compressed,) = packed
    entries = _tile_entries(shape, dtype)
    least = entries // 2 * dtype.itemsize + entries // 8
    if compressed.dtype != torch.uint8 or compressed.numel() < least or not compressed.is_contiguous():
        raise RuntimeError(
            f"a 2:4 weight of shape {shape} needs at least {least} contiguous bytes, "
            f"got {compressed.numel()} of {compressed.dtype}"
        )


def prepare(x_shape: torch.Size, features: int, dtype: torch.dtype, device: torch.device) -> Product | None:
    return functools.partial(_linear, (features, x_shape[-1])) if has_sparse_cores(device, dtype) else None


def prepare_transposed(x_shape: torch.Size, features: int, dtype: torch.dtype, device: torch.device) -> Product | None:
    return None


def _linear(
    shape: tuple[int, int], x: Tensor, compressed: Tensor, bias: Tensor | None, activation: str | None, alpha: float
) -> Tensor:
    product = _multiply(x.reshape(-1, shape[1]), compressed, shape)
    y = x.new_empty((*x.shape[:-1], shape[0]), dtype=product.dtype)
    if product.is_floating_point() and (activation or alpha != 1):
        product = product.float()
    y.view(product.shape).copy_(finish(product, bias, activation, alpha))
    return y


def _multiply(x: Tensor, compressed: Tensor, shape: tuple[int, int]) -> Tensor:
    """(M, K) -> (M, N), in any layout."""
    most_rows = _round_up(min(_MOST_ROWS, _MOST_ENTRIES // max(shape)), _ROW_MULTIPLE)
    if len(x) <= most_rows:
        return _multiply_at_once(x, compressed, shape)
    product = x.new_empty((len(x), shape[0]), dtype=result_dtype(x.dtype))
    for rows, target in zip(x.split(most_rows), product.split(most_rows)):
        target.copy_(_multiply_at_once(rows, compressed, shape))
    return product


def _multiply_at_once(x: Tensor, compressed: Tensor, shape: tuple[int, int]) -> Tensor:
    features, columns = shape
    padded = x.new_zeros(_round_up(len(x), _ROW_MULTIPLE), _round_up(columns, _WEIGHT_MULTIPLE))
    padded[: len(x), :columns] = x
    weight = compressed.view(x.dtype).view(_round_up(features, _WEIGHT_MULTIPLE), -1)
    out_dtype = None if x.is_floating_point() else result_dtype(x.dtype)
    with torch.cuda.device(x.device):
        return compat.cusparselt_mm(weight, padded.t(), out_dtype=out_dtype).t()[: len(x), :features]


def _read_columns(compressed: Tensor, shape: tuple[int, int], dtype: torch.dtype, columns: range) -> Tensor:
    """Some columns of the weight, as rows. The library has no inverse of packing, so we multiply by the identity.

    That would turn the neighbour of an infinity into NaN. So each byte of the values, which lead the packed form,
    goes through as a small whole number of its own.
    """
    identity = compressed.new_zeros((len(columns), shape[1]), dtype=dtype)
    identity.diagonal(columns.start).fill_(1)
    if dtype == torch.int8:
        return _multiply(identity, compressed, shape).to(dtype)
    value_bytes = _round_up(shape[0], _WEIGHT_MULTIPLE) * _round_up(shape[1], _WEIGHT_MULTIPLE)
    planes = []
    for byte in range(2):
        plane = compressed.clone()
        plane[:value_bytes].view(dtype).copy_(compressed[byte:value_bytes:2])
        planes.append(_multiply(identity, plane, shape).to(torch.uint8))
    return torch.stack(planes, dim=-1).flatten().view(dtype).view(len(columns), shape[0])


def _uses_library(device: torch.device, dtype: torch.dtype, entries: int) -> bool:
    return entries > 0 and has_sparse_cores(device, dtype)


def _tile_entries(shape: tuple[int, int], dtype: torch.dtype) -> int:
    return _round_up(shape[0], tiles.TILE_ROWS) * _round_up(shape[1], tiles.tile_columns(dtype))


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
