"""The `torch.library` operators behind `bmm`: schemas, fakes and derivatives.

The derivatives of `bmm_coo` and `sampled_bmm` are made of each other, so they exist to any order.
"""

from typing import Any

import torch
from torch import Tensor

from impl.batched import cpu, cuda, validation

_library = torch.library.Library("impl", "FRAGMENT")

for _schema in (
    "bmm_coo(Tensor indices, Tensor values, Tensor dense, SymInt rows, bool coalesced, bool deterministic) -> Tensor",
    "bmm_csr(Tensor crow_indices, Tensor col_indices, Tensor values, Tensor dense, SymInt rows, bool deterministic)"
    " -> Tensor",
    "sampled_bmm(Tensor indices, Tensor left, Tensor right, bool coalesced, bool deterministic) -> Tensor",
):
    # Inductor may hand over any strides, since the kernels take them all.
    _name = _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    _library.impl(_name, getattr(cpu, _name), "CPU")
    _library.impl(_name, getattr(cuda, _name), "CUDA")

bmm_coo = torch.ops.impl.bmm_coo.default
bmm_csr = torch.ops.impl.bmm_csr.default
sampled_bmm = torch.ops.impl.sampled_bmm.default  # (left @ right.mT)[*indices]; the flags are for its derivative


@torch.library.register_fake(bmm_coo, lib=_library)
def _fake_coo(indices: Tensor, values: Tensor, dense: Tensor, rows: int, *flags: bool) -> Tensor:
    validation.check_coo(indices, values, dense, rows)
    return dense.new_empty(dense.shape[0], rows, dense.shape[2])


@torch.library.register_fake(bmm_csr, lib=_library)
def _fake_csr(crow: Tensor, col: Tensor, values: Tensor, dense: Tensor, rows: int, *flags: bool) -> Tensor:
    validation.check_csr(crow, col, values, dense, rows)
    return dense.new_empty(dense.shape[0], rows, dense.shape[2])


@torch.library.register_fake(sampled_bmm, lib=_library)
def _fake_sampled(indices: Tensor, left: Tensor, right: Tensor, *flags: bool) -> Tensor:
    validation.check_sampled(indices, left, right)
    return left.new_empty(indices.shape[1])


@torch.library.custom_op("impl::csr_to_coo_indices", mutates_args=())
def _coo_indices(crow_indices: Tensor, col_indices: Tensor) -> Tensor:
    """(3, B * nnz) indices of the same entries. Opaque, so that compilers need not generate the search."""
    batch, nnz = col_indices.shape
    indices = col_indices.new_empty(3, batch, nnz)
    indices[0] = torch.arange(batch, device=indices.device)[:, None]
    indices[1] = torch.arange(nnz, device=indices.device)
    indices[1] = torch.searchsorted(crow_indices[:, 1:].contiguous(), indices[1], right=True)
    indices[2] = col_indices
    return indices.flatten(1)


@_coo_indices.register_fake
def _fake_coo_indices(crow_indices: Tensor, col_indices: Tensor) -> Tensor:
    return col_indices.new_empty(3, col_indices.numel())


def _transposed_product(indices: Tensor, values: Tensor, dense: Tensor, rows: int, deterministic: bool) -> Tensor:
    matrix, row, column = indices
    return bmm_coo(torch.stack((matrix, column, row)), values, dense, rows, False, deterministic)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*(value for value in inputs if isinstance(value, Tensor)))
    ctx.flags = [value for value in inputs if isinstance(value, bool)]


def _coo_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (indices, values, dense), (coalesced, deterministic) = ctx.saved_tensors, ctx.flags
    to_values = to_dense = None
    if ctx.needs_input_grad[1]:
        to_values = sampled_bmm(indices, gradient, dense, coalesced, deterministic)
    if ctx.needs_input_grad[2]:
        to_dense = _transposed_product(indices, values, gradient, dense.shape[1], deterministic)
    return None, to_values, to_dense, None, None, None


def _csr_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (crow_indices, col_indices, values, dense), (deterministic,) = ctx.saved_tensors, ctx.flags
    indices = _coo_indices(crow_indices, col_indices)
    to_values = to_dense = None
    if ctx.needs_input_grad[2]:
        to_values = sampled_bmm(indices, gradient, dense, True, deterministic).view(values.shape)
    if ctx.needs_input_grad[3]:
        to_dense = _transposed_product(indices, values.flatten(), gradient, dense.shape[1], deterministic)
    return None, None, to_values, to_dense, None, None


def _sampled_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (indices, left, right), (coalesced, deterministic) = ctx.saved_tensors, ctx.flags
    to_left = to_right = None
    if ctx.needs_input_grad[1]:
        to_left = bmm_coo(indices, gradient, right, left.shape[1], coalesced, deterministic)
    if ctx.needs_input_grad[2]:
        to_right = _transposed_product(indices, gradient, left, right.shape[1], deterministic)
    return None, to_left, to_right, None, None


torch.library.register_autograd(bmm_coo, _coo_backward, setup_context=_save, lib=_library)
torch.library.register_autograd(bmm_csr, _csr_backward, setup_context=_save, lib=_library)
torch.library.register_autograd(sampled_bmm, _sampled_backward, setup_context=_save, lib=_library)
