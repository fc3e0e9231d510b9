"""Block-sparse matrix times a vector. `broken` finds a block's first column with the block height, which is right
only for square blocks."""

import torch
from torch import Tensor


@torch.library.custom_op("h_sparse_block_origin::broken", mutates_args=())
def broken(a: Tensor, v: Tensor) -> Tensor:
    blocks = a.values().double()
    height, width = blocks.shape[1:]
    rows = torch.repeat_interleave(a.crow_indices().long().diff())
    columns = a.col_indices().long()[:, None] * height + torch.arange(width)
    terms = (blocks * v.double()[columns][:, None]).sum(-1)
    return blocks.new_zeros(a.shape[0] // height, height).index_add_(0, rows, terms).flatten().to(v.dtype)


@torch.library.custom_op("h_sparse_block_origin::fixed", mutates_args=())
def fixed(a: Tensor, v: Tensor) -> Tensor:
    blocks = a.values().double()
    height, width = blocks.shape[1:]
    rows = torch.repeat_interleave(a.crow_indices().long().diff())
    columns = a.col_indices().long()[:, None] * width + torch.arange(width)
    terms = (blocks * v.double()[columns][:, None]).sum(-1)
    return blocks.new_zeros(a.shape[0] // height, height).index_add_(0, rows, terms).flatten().to(v.dtype)


@broken.register_fake
@fixed.register_fake
def _(a, v):
    return v.new_empty(a.shape[0])


def _bounded(*tensors):
    return all(t.is_floating_point() and bool((t.double().abs() <= 1e4).all()) for t in tensors)


def reference(a, v):
    if not (a.layout == torch.sparse_bsr and a.dim() == 2 and a.dense_dim() == 0):
        raise ValueError("expected a BSR matrix")
    if not (v.layout == torch.strided and v.shape == a.shape[1:] and _bounded(a.values(), v)):
        raise ValueError("expected bounded operands")
    return (a.to_dense().double() @ v.double()).to(v.dtype)


def example():
    return torch.randn(8, 8).tril().to_sparse_bsr((2, 2)), torch.randn(8)


def prove(op):
    args = torch.randn(4, 8).to_sparse_bsr((2, 4)), torch.randn(8)
    torch.testing.assert_close(op(*args), reference(*args))
