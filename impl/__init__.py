"""Sparse operators that are right on every layout."""

from impl.semi_structured import SemiStructuredTensor, linear, prune_2_4, sparsify, to_sparse_semi_structured

__all__ = [
    "SemiStructuredTensor",
    "linear",
    "prune_2_4",
    "sparsify",
    "to_sparse_semi_structured",
]
