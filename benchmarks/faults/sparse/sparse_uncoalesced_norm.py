"""Euclidean norm of each row of a COO matrix. `broken` squares the stored values
before duplicates of one coordinate have been added together."""

import torch

SOURCE = "pytorch/pytorch#1447"


def _make(name, prepare):
    @torch.library.custom_op(f"sparse_uncoalesced_norm::{name}", mutates_args=())
    def row_norm(a: torch.Tensor) -> torch.Tensor:
        wide = prepare(a.double())
        squares = torch.zeros(a.shape[0], dtype=torch.float64)
        squares.index_add_(0, wide._indices()[0], wide._values().square())
        return squares.sqrt().to(a.dtype)

    row_norm.register_fake(lambda a: torch.empty(a.shape[0], dtype=a.dtype, device=a.device))
    return row_norm


broken = _make("broken", lambda a: a)
fixed = _make("fixed", lambda a: a.coalesce())


def reference(a):
    if a.layout != torch.sparse_coo or a.dim() != 2 or a.dense_dim() or not a.is_floating_point():
        raise ValueError("expected a floating-point COO matrix")
    return a.double().to_dense().square().sum(1).sqrt().to(a.dtype)


def example():
    return (torch.randn(8, 8).tril().to_sparse(),)


def prove(op):
    a = torch.sparse_coo_tensor([[0, 1, 0], [2, 0, 2]], [3.0, 1.0, 4.0], (2, 3))
    torch.testing.assert_close(op(a), reference(a))
