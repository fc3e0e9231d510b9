"""BSR @ dense, reading blocks stored in either order. For column-major blocks `broken` takes the block's width as
the leading dimension, which is right only for square blocks."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _make(name, leading):
    @torch.library.custom_op(f"sparse_column_major_rectangular_blocks::{name}", mutates_args=())
    def mm(a: Tensor, b: Tensor) -> Tensor:
        blocks, acc = a.values(), torch.promote_types(b.dtype, torch.float32)
        count, height, width = blocks.shape
        if count and not blocks.is_contiguous() and blocks.mT.is_contiguous():
            at = torch.arange(height)[:, None] + torch.arange(width) * leading(height, width)
            blocks = blocks.mT.flatten(1)[:, at % (height * width)]
        panels = b.to(acc).unflatten(0, (len(b) // width, width))[a.col_indices()]
        out = b.new_zeros(a.shape[0] // height, height, b.shape[1], dtype=acc)
        out.index_add_(0, torch.repeat_interleave(a.crow_indices().long().diff()), blocks.to(acc) @ panels)
        return b.new_empty(a.shape[0], b.shape[1]).copy_(out.flatten(0, 1))

    mm.register_fake(lambda a, b: b.new_empty(a.shape[0], b.shape[1]))
    return mm


broken = _make("broken", lambda height, width: width)
fixed = _make("fixed", lambda height, width: height)


def reference(a, b):
    if a.layout != torch.sparse_bsr or a.dim() != 2 or b.layout != torch.strided or b.dim() != 2:
        raise ValueError("expected a BSR matrix and a dense matrix")
    a = a.to_dense()
    if a.dtype != b.dtype or not a.is_floating_point():
        raise ValueError("expected float tensors of one dtype")
    if not all((t.double().abs() <= 1e6).all() for t in (a, b)):
        raise ValueError("expected magnitudes of at most 1e6")
    return (a.double() @ b.double()).to(b.dtype)


def example():
    return torch.randn(8, 12).tril().to_sparse_bsr((2, 2)), torch.randn(12, 5)


def prove(op):
    blocks = torch.arange(6.0).view(1, 3, 2).mT
    args = torch.sparse_bsr_tensor(torch.tensor([0, 1]), torch.tensor([0]), blocks, (2, 3)), torch.eye(3)
    torch.testing.assert_close(op(*args), reference(*args))
