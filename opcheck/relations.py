"""The functions that inferred specs are made of. Saved spec files import them from here, so their names stay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def same_values(other: torch.Tensor) -> torch.Tensor:
    return other.clone(memory_format=torch.contiguous_format)


def lengths_of(offsets: torch.Tensor) -> torch.Tensor:
    return offsets.diff()


def starts_of(lengths: torch.Tensor) -> torch.Tensor:
    return (lengths.cumsum(-1) - lengths).to(lengths.dtype)


def longest(lengths: torch.Tensor) -> int:
    return int(lengths.max()) if lengths.numel() else 0


def longest_step(offsets: torch.Tensor) -> int:
    return longest(offsets.diff())


def counting_up(drawn: torch.Tensor, *_: Any) -> torch.Tensor:
    """A pattern: 0, 1, 2, ... along the last dimension."""
    return torch.arange(drawn.shape[-1]).expand(drawn.shape).to(drawn.dtype)


def sorted_along(dim: int, descending: bool, drawn: torch.Tensor, *_: Any) -> torch.Tensor:
    """A pattern, as of running sums."""
    return drawn.nan_to_num().sort(max(dim, -drawn.dim()), descending).values


def tiled(values: torch.Tensor, drawn: torch.Tensor, *_: Any) -> torch.Tensor:
    """A pattern: the example's own values, cut or repeated from their first corner. A causal mask stays causal."""
    values = values.reshape([1] * (drawn.dim() - values.dim()) + [*values.shape])
    values = values[(0,) * (values.dim() - drawn.dim())]
    for dim, size in enumerate(drawn.shape):
        values = values.index_select(dim, torch.arange(size) % values.shape[dim])
    lowest = torch.finfo(drawn.dtype).min  # what such a mask holds in each dtype
    return torch.where(values.isinf(), values.double(), values.double().clamp(min=lowest)).to(drawn.dtype)


def rows_like(
    rows: torch.Tensor, index_columns: Sequence[int], drawn: torch.Tensor, _: Any, generator: torch.Generator
) -> torch.Tensor:
    """A pattern for columns with roles, as boxes have. A row between two of the example's keeps their inequalities."""
    shape = drawn.shape[:-1]
    first, second = (rows[torch.randint(len(rows), shape, generator=generator)] for _ in range(2))
    mixed = first.lerp(second, torch.rand(*shape, 1, dtype=rows.dtype, generator=generator))
    for column in index_columns:
        mixed[..., column] = drawn[..., column].double().round()
    return mixed.to(drawn.dtype)


def within_the_unit_circle(drawn: torch.Tensor, *_: Any) -> torch.Tensor:
    """A pattern for complex gates and phases."""
    return drawn / drawn.abs().clamp(min=1)


def zero_where(zeros: torch.Tensor, drawn: torch.Tensor, *_: Any) -> torch.Tensor:
    """A pattern for a tensor of one shape."""
    return drawn.masked_fill(zeros, 0)
