"""Moves each column of a COO matrix to the column that `mapping` names, and returns a COO matrix. `broken` passes on
the input's coalesced flag, which is false for the result unless the mapping keeps the columns in order and apart."""

import torch

SOURCE = None


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _bounded(limit, *tensors):
    for t in tensors:
        if not (t.detach().to(torch.complex128).abs() <= limit).all():
            raise ValueError(f"values must be finite and at most {limit:g} in magnitude")


def _floats(*tensors):
    if not all(t.is_floating_point() and t.dtype == tensors[0].dtype for t in tensors):
        raise ValueError("expected float tensors of one dtype")


def _check(a, mapping):
    _floats(a)
    _require(a.layout == torch.sparse_coo and a.dim() == a.sparse_dim() == 2, "expected a COO matrix")
    _require(mapping.shape == a.shape[1:] and mapping.dtype == torch.int64, "expected an int64 label for each column")
    _require(((mapping >= 0) & (mapping < a.shape[1])).all(), "label out of range")


def _make(faulty):
    def relabel(a, mapping):
        _check(a, mapping)
        merged = a.double().coalesce()
        row, col = merged.indices()
        indices, flag = torch.stack([row, mapping[col]]), faulty and a.is_coalesced()
        out = torch.sparse_coo_tensor(
            indices, merged.values().clone(), a.shape, is_coalesced=flag, check_invariants=False
        )
        return out.coalesce().to(a.dtype)

    return relabel


broken, fixed = _make(True), _make(False)


def reference(a, mapping):
    _check(a, mapping)
    _bounded(1e4, a.detach()._values())
    merged = a.double().coalesce()
    indices = merged.indices().clone()
    indices[1] = mapping[indices[1]]
    return (
        torch.sparse_coo_tensor(indices, merged.values().clone(), a.shape, check_invariants=True).coalesce().to(a.dtype)
    )


def example():
    return torch.randn(5, 8).triu().to_sparse(), torch.arange(8)


def prove(op):
    args = torch.tensor([[1.0, -3.0, 2.0]]).to_sparse(), torch.tensor([2, 2, 0])
    torch.testing.assert_close(op(*args).abs().to_dense(), reference(*args).abs().to_dense())
