"""Neighbour aggregation with a COO adjacency matrix. `broken` builds row pointers by counting and walks the entries
in stored order, which assumes that they are sorted by row."""

import torch
from torch import Tensor


@torch.library.custom_op("h_sparse_pointer_from_unsorted::broken", mutates_args=())
def broken(a: Tensor, features: Tensor) -> Tensor:
    rows, columns = a._indices()
    rows = torch.repeat_interleave(torch.bincount(rows, minlength=a.shape[0]))
    messages = a._values().double()[:, None] * features.double()[columns]
    return messages.new_zeros(a.shape[0], features.shape[1]).index_add_(0, rows, messages).to(features.dtype)


@torch.library.custom_op("h_sparse_pointer_from_unsorted::fixed", mutates_args=())
def fixed(a: Tensor, features: Tensor) -> Tensor:
    rows, columns = a._indices()

    messages = a._values().double()[:, None] * features.double()[columns]
    return messages.new_zeros(a.shape[0], features.shape[1]).index_add_(0, rows, messages).to(features.dtype)


@broken.register_fake
@fixed.register_fake
def _(a, features):
    return features.new_empty(a.shape[0], features.shape[1])


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(a, features):
    if not (a.layout == torch.sparse_coo and a.dim() == a.sparse_dim() == 2):
        raise ValueError("expected a COO matrix")
    if not (features.layout == torch.strided and features.dim() == 2 and _bounded(a._values(), features)):
        raise ValueError("expected bounded operands")
    return (a.double().to_dense() @ features.double()).to(features.dtype)


def example():
    return torch.randn(8, 8).tril().to_sparse(), torch.randn(8, 4)


def prove(op):
    args = torch.sparse_coo_tensor([[1, 0], [0, 1]], [1.0, 2.0], (2, 2)), torch.eye(2)
    torch.testing.assert_close(op(*args), reference(*args))
