"""Batches of sparse matrices as tuples of plain tensors, which compiled graphs accept where native ones fail."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from impl import compat


class BatchedCOO(NamedTuple):
    """Entries of a (B, M, K) tensor in any order; duplicates add up.

    `coalesced` promises that the entries are sorted by matrix and row, which saves grouping them.
    """

    indices: Tensor  # (3, nnz): matrix, row, column
    values: Tensor  # (nnz,)
    shape: Sequence[int]
    coalesced: bool = False


class BatchedCSR(NamedTuple):
    """A (B, M, K) tensor in compressed rows, with `nnz` entries in each matrix."""

    crow_indices: Tensor  # (B, M + 1)
    col_indices: Tensor  # (B, nnz)
    values: Tensor  # (B, nnz)
    shape: Sequence[int]


class BatchedBSR(NamedTuple):
    """A (B, M, K) tensor in compressed rows of dense blocks, with `nnz` blocks in each matrix."""

    crow_indices: Tensor  # (B, M / height + 1)
    col_indices: Tensor  # (B, nnz)
    values: Tensor  # (B, nnz, height, width)
    shape: Sequence[int]


Batched = BatchedCOO | BatchedCSR | BatchedBSR


def traceable(sparse: Tensor) -> Batched:
    """Wraps the buffers of a COO, CSR or BSR tensor. Gradients flow to `sparse`.

    Only compressed values that need a gradient are copied.
    """
    layout = getattr(sparse, "layout", type(sparse).__name__)
    if layout is torch.sparse_coo:
        needs_gradient = sparse.requires_grad and torch.is_grad_enabled()
        values = _StoredValues.apply(sparse) if needs_gradient else compat.coo_values(sparse)
        return BatchedCOO(compat.coo_indices(sparse), values, tuple(sparse.shape), sparse.is_coalesced())
    if layout is torch.sparse_csr or layout is torch.sparse_bsr:
        # `values()` is a view of the sparse tensor, and Dynamo would try to trace its base.
        values = sparse.values().clone() if sparse.requires_grad else sparse.values().detach()
        wrapper = BatchedCSR if layout is torch.sparse_csr else BatchedBSR
        return wrapper(sparse.crow_indices(), sparse.col_indices(), values, tuple(sparse.shape))
    raise TypeError(
        f"the sparse operand must be a COO, CSR or BSR tensor, or a BatchedCOO, BatchedCSR or BatchedBSR, got {layout}"
    )


class _StoredValues(torch.autograd.Function):
    """`_values()` with a gradient. Torch only has one after `coalesce()`, which waits for the device."""

    @staticmethod
    def forward(ctx: Any, sparse: Tensor) -> Tensor:
        ctx.save_for_backward(sparse)
        return compat.coo_values(sparse).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (sparse,) = ctx.saved_tensors
        indices, coalesced = compat.coo_indices(sparse), sparse.is_coalesced()
        if not coalesced:
            # Every copy of an entry has that element's whole gradient, and a sparse tensor would add them up.
            gradient = gradient.masked_fill(_repeats(indices, sparse.shape), 0)
        return torch.sparse_coo_tensor(indices, gradient, sparse.shape, is_coalesced=coalesced, check_invariants=False)


def _repeats(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """For each entry, whether an earlier one has the same position."""
    matrix, row, column = indices
    positions, order = ((matrix * shape[1] + row) * shape[2] + column).sort(stable=True)
    repeats = torch.zeros_like(order, dtype=torch.bool)
    repeats[order[1:]] = positions[1:] == positions[:-1]
    return repeats
