"""What the four compressed layouts have in common.

A matrix is a grid of blocks, which are single elements for CSR and CSC. A *line* is a row of that grid, or a column
for CSC and BSC, and a *slot* is a place in a line. A slot is kept if any of its elements differs from zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.complex32, torch.complex64, torch.complex128),
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(getattr(torch, name) for name in _FLOAT8),
)

Parts = tuple[Tensor, Tensor, Tensor]  # compressed indices, plain indices, values


class Format(NamedTuple):
    by_columns: bool
    blocksize: tuple[int, ...]  # empty for CSR and CSC

    @property
    def name(self) -> str:
        return f"to_sparse_{'b' if self.blocksize else 'c'}s{'c' if self.by_columns else 'r'}"

    def check(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        if len(shape) < 2:
            raise ValueError(f"{self.name}: the input needs at least 2 dimensions, got shape {tuple(shape)}")
        if dtype not in DTYPES:
            raise TypeError(f"{self.name}: dtype {dtype} is not supported")
        if not self.blocksize:
            return
        if len(self.blocksize) != 2 or min(self.blocksize) < 1:
            raise ValueError(f"{self.name}: blocksize must be two positive integers, got {self.blocksize}")
        if shape[-2] % self.blocksize[0] or shape[-1] % self.blocksize[1]:
            raise ValueError(
                f"{self.name}: the matrix shape {tuple(shape[-2:])} must be divisible by blocksize {self.blocksize}"
            )

    def lines_and_slots(self, shape: Sequence[int]) -> tuple[int, int]:
        height, width = self.blocksize or (1, 1)
        rows, columns = shape[-2] // height, shape[-1] // width
        return (columns, rows) if self.by_columns else (rows, columns)

    def view(self, dense: Tensor) -> Tensor:
        """`dense` as (*batch, lines, slots, *blocksize)."""
        if not self.blocksize:
            return dense.mT if self.by_columns else dense
        (*batch, rows, columns), (height, width) = dense.shape, self.blocksize
        grid = dense.view(*batch, rows // height, height, columns // width, width).transpose(-3, -2)
        return grid.transpose(-4, -3) if self.by_columns else grid

    def empty_compressed(self, dense: Tensor) -> Tensor:
        *batch, _, _ = shape = dense.shape
        return dense.new_empty(*batch, self.lines_and_slots(shape)[0] + 1, dtype=torch.int64)

    def empty_entries(self, dense: Tensor, nnz: int | torch.SymInt) -> tuple[Tensor, Tensor]:
        """Plain indices and values."""
        *batch, _, _ = dense.shape
        return dense.new_empty(*batch, nnz, dtype=torch.int64), dense.new_empty(*batch, nnz, *self.blocksize)

    def parts_of_nothing(self, dense: Tensor) -> Parts:
        """The result for an input with no elements."""
        return self.empty_compressed(dense).zero_(), *self.empty_entries(dense, 0)

    def unequal_counts(self, batch: Sequence[int], first_count: int, matrix: int, count: int) -> ValueError:
        first, other = ([int(index) for index in numpy.unravel_index(flat, batch)] for flat in (0, matrix))
        return ValueError(
            f"{self.name}: every matrix of a batch must have the same number of non-zero "
            f"{'blocks' if self.blocksize else 'elements'}, but matrix {first} has {first_count} "
            f"and matrix {other} has {count}"
        )
