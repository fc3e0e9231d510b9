"""Conversions from dense tensors to torch's compressed sparse layouts.

`convert` wraps the result of the one plain-tensor operator in `ops`, which sees all four layouts as lines of slots
(`format`) and runs on `cpu` or `cuda`.
"""

from impl.compressed.convert import to_sparse_bsc, to_sparse_bsr, to_sparse_csc, to_sparse_csr

__all__ = ["to_sparse_bsc", "to_sparse_bsr", "to_sparse_csc", "to_sparse_csr"]
