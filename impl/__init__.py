"""Sparse operators that are right on every layout."""

from impl.batched import BatchedBSR, BatchedCOO, BatchedCSR, bmm, traceable
from impl.compressed import to_sparse_bsc, to_sparse_bsr, to_sparse_csc, to_sparse_csr
from impl.semi_structured import (
    SemiStructuredTensor,
    densify,
    linear,
    load_model,
    prune_2_4,
    save_model,
    scaled_linear,
    sparsify,
    to_sparse_semi_structured,
)

__all__ = [
    "BatchedBSR",
    "BatchedCOO",
    "BatchedCSR",
    "SemiStructuredTensor",
    "bmm",
    "densify",
    "linear",
    "load_model",
    "prune_2_4",
    "save_model",
    "scaled_linear",
    "sparsify",
    "to_sparse_bsc",
    "to_sparse_bsr",
    "to_sparse_csc",
    "to_sparse_csr",
    "to_sparse_semi_structured",
    "traceable",
]
