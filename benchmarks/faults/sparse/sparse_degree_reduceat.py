"""Row sums of a CSR matrix. `broken` seeds each sum with the value at the row's start pointer, so an empty row
takes the first value of a later row."""

import itertools

import torch


def broken(a):
    bounds, values = a.crow_indices().tolist(), a.values().detach().double()
    out = values.new_zeros(a.shape[0])
    for row, (start, end) in enumerate(itertools.pairwise(bounds)):
        out[row] = values[start : max(end, start + 1)].sum()
    return out.to(a.dtype)


def fixed(a):
    bounds, values = a.crow_indices().tolist(), a.values().detach().double()
    out = values.new_zeros(a.shape[0])
    for row, (start, end) in enumerate(itertools.pairwise(bounds)):
        out[row] = values[start:end].sum()
    return out.to(a.dtype)


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(a):
    if not (a.layout == torch.sparse_csr and a.dim() == 2 and a.dense_dim() == 0 and _bounded(a.values())):
        raise ValueError("expected a bounded CSR matrix")
    return a.detach().to_dense().double().sum(1).to(a.dtype)


def example():
    return (torch.randn(8, 8).tril().to_sparse_csr(),)


def prove(op):
    args = (torch.tensor([[0.0, 0.0], [1.0, 2.0]]).to_sparse_csr(),)
    torch.testing.assert_close(op(*args), reference(*args))
