"""Transposes a CSR matrix into a new CSR matrix with a counting sort. `broken` sizes its counters, and so the result,
by the largest stored column, which loses any empty columns at the end."""

import torch
import torch.nn.functional as F

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _check(a):
    _floats(a)
    _require(a.layout == torch.sparse_csr and a.dim() == 2 and a.dense_dim() == 0, "expected a CSR matrix")


def _make(faulty):
    def transpose(a):
        _check(a)
        col, kind = a.col_indices().long(), a.col_indices().dtype
        row = torch.repeat_interleave(a.crow_indices().long().diff())
        counts = torch.bincount(col, minlength=0 if faulty else a.shape[1])
        pointer, order = F.pad(counts.cumsum(0), (1, 0)), col.argsort(stable=True)
        parts = pointer.to(kind), row[order].to(kind), a.detach().values()[order]
        return torch.sparse_csr_tensor(*parts, (len(counts), a.shape[0]), check_invariants=True)

    return transpose


broken, fixed = _make(True), _make(False)


def reference(a):
    _check(a)
    return a.detach().t().to_sparse_csr()


def example():
    return (torch.randn(5, 8).triu().to_sparse_csr(),)


def prove(op):
    a = torch.tensor([[1.0, 0, 0], [2, 3, 0]]).to_sparse_csr()
    torch.testing.assert_close(op(a).to_dense(), reference(a).to_dense())
