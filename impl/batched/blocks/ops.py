"""The `torch.library` operators behind a block-sparse `bmm`: schemas, fakes and derivatives.

The derivatives of `bmm_bsr` and `sampled_bsr` are made of each other, so they exist to any order.
"""

from typing import Any

import torch
from torch import Tensor

from impl.batched import validation
from impl.batched.blocks import cpu, cuda

_library = torch.library.Library("impl", "FRAGMENT")

for _schema in (
    "bmm_bsr(Tensor crow_indices, Tensor col_indices, Tensor values, Tensor dense, SymInt rows) -> Tensor",
    "sampled_bsr(Tensor crow_indices, Tensor col_indices, Tensor left, Tensor right, SymInt height, SymInt width)"
    " -> Tensor",
):
    _name = _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    _library.impl(_name, getattr(cpu, _name), "CPU")
    _library.impl(_name, getattr(cuda, _name), "CUDA")

bmm_bsr = torch.ops.impl.bmm_bsr.default
sampled_bsr = torch.ops.impl.sampled_bsr.default  # the stored blocks of left @ right.mT


@torch.library.register_fake(bmm_bsr, lib=_library)
def _fake_product(crow: Tensor, col: Tensor, values: Tensor, dense: Tensor, rows: int) -> Tensor:
    validation.check_bsr(crow, col, values, dense, rows)
    return dense.new_empty(dense.shape[0], rows, dense.shape[2])


@torch.library.register_fake(sampled_bsr, lib=_library)
def _fake_sampled(crow: Tensor, col: Tensor, left: Tensor, right: Tensor, height: int, width: int) -> Tensor:
    validation.check_sampled_bsr(crow, col, left, right, height, width)
    return left.new_empty(*col.shape, height, width)


@torch.library.custom_op("impl::transposed_indices", mutates_args=())
def _transposed_indices(crow: Tensor, col: Tensor, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """The indices of the transpose, and the position here of each of its blocks.

    Opaque, so that compilers need not generate the searches.
    """
    sorted_columns, order = col.contiguous().sort(stable=True)
    boundaries = torch.arange(columns + 1, dtype=col.dtype, device=col.device).repeat(len(col), 1)
    is_narrow = col.dtype == torch.int32
    starts = torch.searchsorted(sorted_columns, boundaries, out_int32=is_narrow)
    rows = torch.searchsorted(crow[:, 1:].contiguous(), order, right=True, out_int32=is_narrow)
    return starts, rows, order


@_transposed_indices.register_fake
def _fake_transposed_indices(crow: Tensor, col: Tensor, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    starts = col.new_empty(col.shape[0], columns + 1)
    return starts, col.new_empty(col.shape), col.new_empty(col.shape, dtype=torch.int64)


def _transposed_product(crow: Tensor, col: Tensor, values: Tensor, dense: Tensor, rows: int) -> Tensor:
    crow, col, order = _transposed_indices(crow, col, rows // values.shape[3])
    matrix = torch.arange(order.shape[0], device=order.device)[:, None]
    return bmm_bsr(crow, col, values[matrix, order].mT, dense, rows)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _product_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    crow, col, values, dense = ctx.saved_tensors
    to_values = to_dense = None
    if ctx.needs_input_grad[2]:
        to_values = sampled_bsr(crow, col, gradient, dense, *values.shape[2:])
    if ctx.needs_input_grad[3]:
        to_dense = _transposed_product(crow, col, values, gradient, dense.shape[1])
    return None, None, to_values, to_dense, None


def _sampled_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    crow, col, left, right = ctx.saved_tensors
    to_left = to_right = None
    if ctx.needs_input_grad[2]:
        to_left = bmm_bsr(crow, col, gradient, right, left.shape[1])
    if ctx.needs_input_grad[3]:
        to_right = _transposed_product(crow, col, gradient, left, right.shape[1])
    return None, None, to_left, to_right, None, None


torch.library.register_autograd(bmm_bsr, _product_backward, setup_context=_save, lib=_library)
torch.library.register_autograd(sampled_bsr, _sampled_backward, setup_context=_save, lib=_library)
