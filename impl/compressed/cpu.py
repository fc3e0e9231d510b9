"""The CPU conversion. It works through the input in pieces that stay in cache, so no mask of it all is ever made.

It also serves GPUs that cannot run our kernels.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from impl.compressed.format import Format, Parts

_PIECE_ELEMENTS = 1 << 20


def compress(dense: Tensor, by_columns: bool, blocksize: Sequence[int]) -> Parts:
    format = Format(by_columns, tuple(blocksize))
    format.check(dense.shape, dense.dtype)
    if not dense.numel():
        return format.parts_of_nothing(dense)
    batch, (lines, slots) = dense.shape[:-2], format.lines_and_slots(dense.shape)
    positions, values = _kept_slots(format.view(dense), format.blocksize)

    first_lines = torch.arange(math.prod(batch), device=dense.device)[:, None] * lines
    offsets = torch.searchsorted(positions, (first_lines + torch.arange(lines + 1, device=dense.device)) * slots)
    compressed = offsets - offsets[:, :1]
    counts = compressed[:, -1]
    nnz, differing = int(counts[0]), (counts != counts[0]).nonzero()
    if len(differing):
        raise format.unequal_counts(batch, nnz, int(differing[0]), int(counts[differing[0]]))
    plain = positions.remainder_(slots)
    return compressed.view(*batch, lines + 1), plain.view(*batch, nnz), values.view(*batch, nnz, *blocksize)


def _kept_slots(grid: Tensor, blocksize: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The flat positions of the kept slots of (*batch, lines, slots, *blocksize), and what they hold."""
    positions, values, start = [], [], 0
    for piece in _pieces(grid, len(blocksize)):
        slots = piece.contiguous().view(-1, *blocksize)
        kept = slots.bool() if slots.itemsize > 1 else slots != 0  # the cast is faster, but misreads some float8
        if blocksize:
            kept = kept.view(torch.uint8).flatten(1).amax(1)
        found = kept.nonzero().flatten()
        values.append(slots[found])
        positions.append(found.add_(start))
        start += len(slots)
    return torch.cat(positions), torch.cat(values)


def _pieces(grid: Tensor, block_dimensions: int) -> Iterator[Tensor]:
    """Consecutive parts of `grid` that are small, or else are a single block."""
    if grid.numel() <= _PIECE_ELEMENTS or grid.ndim == block_dimensions:
        yield grid
    elif step := _PIECE_ELEMENTS * len(grid) // grid.numel():
        yield from grid.split(step)
    else:
        for part in grid:
            yield from _pieces(part, block_dimensions)
