"""Softmax over the stored entries of each row of a COO matrix, as a COO matrix. `broken` starts each row's maximum at
zero, so a row whose stored entries are all very negative underflows to 0 / 0."""

import torch

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _check(a):
    _require(a.layout == torch.sparse_coo and a.dim() == a.sparse_dim() == 2, "expected a COO matrix")
    _require(a.dtype in (torch.float32, torch.float64), "expected float32 or float64")


def _make(start):
    def softmax(a):
        _check(a)
        a = a.coalesce()
        row, values = a.indices()[0], a.values()
        peak = values.new_full(a.shape[:1], start).scatter_reduce(0, row, values.detach(), "amax")
        weights = (values - peak[row]).exp()
        total = values.new_zeros(a.shape[0]).index_add(0, row, weights)
        indices = a.indices().clone()
        return torch.sparse_coo_tensor(
            indices, weights / total[row], a.shape, is_coalesced=True, check_invariants=False
        )

    return softmax


broken, fixed = _make(0.0), _make(-torch.inf)


def reference(a):
    _check(a)
    _require(min(a.shape) > 0, "empty shape")
    _bounded(1e6, a.detach()._values())
    return torch.sparse.softmax(a.coalesce(), 1)


def example():
    return (torch.randn(6, 9).triu().to_sparse(),)


def prove(op):
    a = torch.tensor([[-200.0, 0, -201], [1, 2, 0]]).to_sparse()
    torch.testing.assert_close(op(a).to_dense(), reference(a).to_dense())
