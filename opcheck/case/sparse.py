"""One of torch's sparse tensors as data: a list of entries, and how its buffers lie in memory."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from opcheck.case.dense import Dense, Transform, dtype_name
from opcheck.case.layout import CONTIGUOUS, Layout
from opcheck.case.values import Shape
from opcheck.support.tensors import parts

FORMATS = {
    "coo": torch.sparse_coo,
    "csr": torch.sparse_csr,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
    "bsc": torch.sparse_bsc,
}
Entry = tuple[int, ...]


@dataclass(frozen=True)
class Sparse:
    format: str
    shape: Shape
    entries: tuple[Entry, ...]  # coordinates in stored order, batch first, counted in blocks
    values: Dense  # shaped as torch stores them
    dense_dims: int = 0
    blocksize: tuple[int, ...] = ()
    coalesced: bool = True
    index_dtype: torch.dtype = torch.int64
    index_layout: Layout = CONTIGUOUS

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Sparse:
        *indices, values = parts(tensor.detach())
        name = next(name for name, layout in FORMATS.items() if layout == tensor.layout)
        shape, dense_dims = tuple(tensor.shape), tensor.dense_dim()
        if name == "coo":
            entries = tuple(map(tuple, indices[0].t().tolist()))
            coalesced, layout = tensor.is_coalesced(), Layout.of(indices[0])
            return cls(name, shape, entries, Dense.of(values), dense_dims, (), coalesced, torch.int64, layout)
        compressed, plain = (index.cpu() for index in indices)
        found = []
        for batch in itertools.product(*map(range, plain.shape[:-1])):
            pairs = zip(torch.repeat_interleave(compressed[batch].diff()).tolist(), plain[batch].tolist())
            found += [(*batch, *(pair if name.endswith("r") else pair[::-1])) for pair in pairs]
        blocksize = tuple(values.shape[plain.dim() : plain.dim() + 2]) if name.startswith("b") else ()
        return cls(name, shape, tuple(found), Dense.of(values), dense_dims, blocksize, True, plain.dtype)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def grid(self) -> Shape:
        """The range of each coordinate of an entry."""
        sparse = self.shape[: len(self.shape) - self.dense_dims]
        blocks = (1,) * (len(sparse) - len(self.blocksize)) + self.blocksize
        return tuple(size // block for size, block in zip(sparse, blocks))

    @property
    def batch(self) -> Shape:
        """The dimensions over which torch requires the same number of entries."""
        return () if self.format == "coo" else self.grid[:-2]

    @property
    def entry_shape(self) -> Shape:
        return self.blocksize + self.shape[len(self.shape) - self.dense_dims :]

    @property
    def divisible(self) -> bool:
        matrix = self.shape[: len(self.shape) - self.dense_dims][-2:]
        return not any(size % block for size, block in zip(matrix, self.blocksize))

    @property
    def traits(self) -> tuple[str, ...]:
        found = [self.format]
        found += [f"{name} indices" for name in self.index_layout.names(2) if name != "contiguous"]
        found += [f"{name} values" for name in self.values.traits if name != "contiguous"]
        flags = {
            "uncoalesced": not self.coalesced,
            "duplicate entries": len(set(self.entries)) < len(self.entries),
            "nnz 0": not self.entries,
            "int32 indices": self.index_dtype == torch.int32,
        }
        return (*found, *(name for name, present in flags.items() if present))

    def stored_order(self, entry: Entry) -> Entry:
        return (*entry[:-2], entry[-1], entry[-2]) if self.format in ("csc", "bsc") else entry

    def values_shape(self, entries: int) -> Shape:
        return (*self.batch, entries // max(math.prod(self.batch), 1), *self.entry_shape)

    def tensor(self) -> torch.Tensor:
        """The stored values, one row for each entry."""
        return self.values.tensor().reshape(len(self.entries), *self.entry_shape)

    def with_values(self, values: torch.Tensor) -> Sparse:
        return replace(self, values=self.values.with_values(values.reshape(self.values_shape(len(self.entries)))))

    def with_entries(self, entries: Sequence[Entry], values: torch.Tensor) -> Sparse:
        """Valid by construction: entries are sorted, made unique and evened out as far as the format requires."""
        keep = list(range(len(entries)))
        if self.coalesced:
            keep = sorted(
                {entry: i for i, entry in enumerate(entries)}.values(), key=lambda i: self.stored_order(entries[i])
            )
        if self.batch:
            groups = [list(group) for _, group in itertools.groupby(keep, lambda i: entries[i][:-2])]
            count = min(map(len, groups)) if groups and len(groups) == math.prod(self.batch) else 0
            keep = [i for group in groups for i in group[:count]]
        return replace(
            self, entries=tuple(entries[i] for i in keep), index_layout=self.index_layout.fitted(2)
        ).with_values(values[keep])

    def indices(self) -> list[Dense]:
        return list(self._indices)

    @cached_property
    def _indices(self) -> list[Dense]:
        coordinates = torch.tensor([self.stored_order(entry) for entry in self.entries], dtype=self.index_dtype)
        coordinates = coordinates.reshape(len(self.entries), len(self.grid))
        if self.format == "coo":
            return [replace(Dense.of(coordinates.t()), layout=self.index_layout)]
        shape = self.values.shape[: len(self.batch) + 1]
        lines = torch.arange(self.stored_order(self.grid)[-2] + 1, dtype=self.index_dtype)
        line_of_entry = coordinates[:, -2].reshape(shape).contiguous()
        compressed = torch.searchsorted(line_of_entry, lines.expand(*self.batch, -1).contiguous())
        plain = coordinates[:, -1].reshape(shape)
        return [Dense.of(index.to(self.index_dtype), self.index_layout) for index in (compressed, plain)]

    def build(
        self, device: str = "cpu", *, padding: float = 0, guard: int = 0, transform: Transform | None = None
    ) -> torch.Tensor:
        indices = [index.build(device, padding=padding, guard=guard) for index in self.indices()]
        values = self.values.build(device, padding=padding, guard=guard, transform=transform)
        return sparse(FORMATS[self.format], indices, values, self.shape, self.coalesced)

    def problem(self) -> str | None:
        """Which of torch's invariants this breaks. Building such a tensor could crash a correct op."""
        grid, keys = self.grid, [self.stored_order(entry) for entry in self.entries]
        counts = Counter(entry[:-2] for entry in self.entries) if self.batch else {}
        rules = {
            "the block size does not fit": self.divisible and len(self.blocksize) == 2 * self.format.startswith("b"),
            "a compressed format needs a matrix of sorted entries and contiguous indices": self.format == "coo"
            or (len(grid) >= 2 and self.coalesced and self.index_layout == Layout(offset=self.index_layout.offset)),
            "an entry is out of range": all(
                len(entry) == len(grid) and all(0 <= i < size for i, size in zip(entry, grid)) for entry in self.entries
            ),
            "the entries are not sorted and unique": not self.coalesced or keys == sorted(set(keys)),
            "the matrices differ in their number of entries": not counts
            or (len(counts) == math.prod(self.batch) and len(set(counts.values())) == 1),
            "the values do not match the entries": self.values.shape == self.values_shape(len(keys)),
            "the index dtype is not allowed": self.index_dtype == torch.int64
            or (self.index_dtype == torch.int32 and self.format != "coo"),
            "indices cannot be expanded": not self.index_layout.expanded,
        }
        return next((problem for problem, holds in rules.items() if not holds), None)

    def shown_values(self) -> str:
        shown = Dense.of(self.tensor()).shown_values()
        return shown and f"{shown} at {list(self.entries)}"

    def describe(self) -> str:
        details = [f"nnz {len(self.entries)}", *(trait for trait in self.traits[1:] if trait != "nnz 0")]
        details += [f"blocks {self.blocksize}"] if self.blocksize else []
        return f"{self.format} {dtype_name(self.dtype)}{list(self.shape)} ({', '.join(details)})"


def sparse(
    layout: torch.layout, indices: list[torch.Tensor], values: torch.Tensor, shape: Shape, coalesced: bool
) -> torch.Tensor:
    """A sparse tensor that uses these very buffers, strides included."""
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(indices[0], values, shape, is_coalesced=coalesced, check_invariants=False)
    return torch.sparse_compressed_tensor(
        indices[0], indices[1], values, shape, layout=layout, device=values.device, check_invariants=False
    )
