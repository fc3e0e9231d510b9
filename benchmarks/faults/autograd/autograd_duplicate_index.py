"""Gathers rows of a table. The backward of `broken` stores each gradient row instead of adding it,
so a row that is selected more than once keeps only one of its contributions."""

import torch
from torch import Tensor

SOURCE = "flagos-ai/FlagGems#359"


@torch.library.custom_op("a_duplicate_index::broken", mutates_args=())
def broken(table: Tensor, index: Tensor) -> Tensor:
    return table.new_empty(len(index), table.shape[1]).copy_(table[index])


@torch.library.custom_op("a_duplicate_index::fixed", mutates_args=())
def fixed(table: Tensor, index: Tensor) -> Tensor:
    return table.new_empty(len(index), table.shape[1]).copy_(table[index])


@broken.register_fake
@fixed.register_fake
def _(table, index):
    return table.new_empty(index.shape[0], table.shape[1])


def _save(ctx, inputs, output):
    ctx.table_shape = inputs[0].shape
    ctx.save_for_backward(inputs[1])


def _scatter_rows(accumulate):
    def backward(ctx, grad):
        rows = grad.new_zeros(ctx.table_shape, dtype=torch.float64)
        return rows.index_put(ctx.saved_tensors, grad.double(), accumulate).to(grad.dtype), None

    return backward


broken.register_autograd(_scatter_rows(accumulate=False), setup_context=_save)
fixed.register_autograd(_scatter_rows(accumulate=True), setup_context=_save)


def reference(table, index):
    if table.dim() != 2 or not table.is_floating_point() or index.dim() != 1 or index.dtype != torch.int64:
        raise ValueError("expected a float matrix and an int64 vector")
    if len(table) == 0 or ((index < 0) | (index >= len(table))).any():
        raise ValueError("empty table or index out of range")
    return table.double().index_select(0, index).to(table.dtype)


def example():
    return torch.randn(16, 32), torch.randperm(16)[:8]


def prove(op):
    def gradient(fn):
        table = torch.ones(3, 2, requires_grad=True)
        return torch.autograd.grad(fn(table, torch.tensor([1, 0, 1])).sum(), table)

    torch.testing.assert_close(gradient(op), gradient(reference))
