"""Sum over the second dimension of a COO tensor with two sparse and any number of dense dimensions.
`broken` derives the size of one entry by dividing by nnz, which fails when nothing is stored."""

import math

import torch

SOURCE = "pytorch/pytorch#82149"


def _make(name, entry_size):
    @torch.library.custom_op(f"sparse_nnz_zero::{name}", mutates_args=())
    def row_sum(a: torch.Tensor) -> torch.Tensor:
        width = entry_size(a)
        values = a._values().double().reshape(a._nnz(), width)
        out = values.new_zeros(a.shape[0], width).index_add_(0, a._indices()[0], values)
        return out.view(a.shape[:1] + a.shape[2:]).to(a.dtype, copy=True)

    row_sum.register_fake(lambda a: torch.empty(a.shape[:1] + a.shape[2:], dtype=a.dtype, device=a.device))
    return row_sum


broken = _make("broken", lambda a: a._values().numel() // a._nnz())
fixed = _make("fixed", lambda a: math.prod(a.shape[2:]))


def reference(a):
    if a.layout != torch.sparse_coo or a.sparse_dim() != 2 or not a.is_floating_point():
        raise ValueError("expected a floating-point COO tensor with two sparse dimensions")
    return a.double().to_dense().sum(1).to(a.dtype)


def example():
    return (torch.randn(8, 8).tril().to_sparse(),)


def prove(op):
    a = torch.zeros(3, 4).to_sparse()
    torch.testing.assert_close(op(a), reference(a))
