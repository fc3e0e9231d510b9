"""The k-th smallest value along a dimension, by sorting a scratch copy. For any dimension but the last `broken`
counts on contiguous() to make that copy; a transposed input is already in order, and is sorted in place."""

import torch
from torch import Tensor

SOURCE = None  # model-written, after no particular report


def _copy(rows, moved):
    return rows.clone(memory_format=torch.contiguous_format)


def _make(name, scratch):
    @torch.library.custom_op(f"schema_selection_sorts_transposed_input::{name}", mutates_args=())
    def select(x: Tensor, k: int, dim: int) -> Tensor:
        x = torch.atleast_1d(x)
        work = scratch(x.movedim(dim, -1), dim % x.dim() != x.dim() - 1)
        work.copy_(work.sort(-1).values)
        return work.new_empty(work.shape[:-1]).copy_(work[..., k - 1])

    select.register_fake(lambda x, k, dim: x.new_empty(torch.atleast_1d(x).movedim(dim, -1).shape[:-1]))
    return select


broken = _make("broken", lambda rows, moved: rows.contiguous() if moved and 1 not in rows.shape else _copy(rows, moved))
fixed = _make("fixed", _copy)


def reference(x, k, dim):
    return x.kthvalue(k, dim).values


def example():
    return torch.randn(8, 16), 3, 1


def prove(op):
    x = torch.tensor([[3.0, 1.0, 2.0], [6.0, 5.0, 4.0]]).t()
    before = x.clone()
    op(x, 1, 0)
    torch.testing.assert_close(x, before)
