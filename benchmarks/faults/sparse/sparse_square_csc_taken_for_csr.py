"""Row sums of a CSR or CSC matrix. `broken` tells the two apart by whether the pointer array has an entry for each
row, so it returns the column sums of a square CSC matrix."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, compresses_rows):
    @torch.library.custom_op(f"sparse_square_csc_taken_for_csr::{name}", mutates_args=())
    def row_sums(a: Tensor) -> Tensor:
        csr = a.layout == torch.sparse_csr
        pointers, plain = (a.crow_indices(), a.col_indices()) if csr else (a.ccol_indices(), a.row_indices())
        rows = torch.repeat_interleave(pointers.long().diff()) if compresses_rows(a, pointers) else plain.long()
        values = a.values().to(torch.promote_types(a.dtype, torch.float32))
        return values.new_zeros(a.shape[0]).index_add_(0, rows.flip(0), values.flip(0)).to(a.dtype)

    row_sums.register_fake(lambda a: torch.empty(a.shape[0], dtype=a.dtype, device=a.device))
    return row_sums


broken = _make("broken", lambda a, pointers: len(pointers) == a.shape[0] + 1)
fixed = _make("fixed", lambda a, pointers: a.layout == torch.sparse_csr)


def reference(a):
    if a.layout not in (torch.sparse_csr, torch.sparse_csc) or a.dim() != 2:
        raise ValueError("expected a CSR or CSC matrix")
    a = a.to_dense()
    if not a.is_floating_point() or not (a.double().abs() <= 1e6).all():
        raise ValueError("expected floats of magnitude at most 1e6")
    return a.double().sum(1).to(a.dtype)


def example():
    return (torch.randn(6, 10).triu().to_sparse_csr(),)


def prove(op):
    a = torch.ones(3, 3).tril().to_sparse_csc()
    torch.testing.assert_close(op(a), reference(a))
