"""The `torch.library` operator behind the conversions: schema, fake and derivative."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from impl.compressed import cpu, cuda
from impl.compressed.format import Format, Parts

_library = torch.library.Library("impl", "FRAGMENT")
_library.define(
    "compress(Tensor dense, bool by_columns, int[] blocksize) -> (Tensor, Tensor, Tensor)",
    tags=(
        torch.Tag.pt2_compliant_tag,
        torch.Tag.flexible_layout,
        torch.Tag.dynamic_output_shape,
        torch.Tag.cudagraph_unsafe,
    ),
)
_library.impl("compress", cpu.compress, "CPU")
_library.impl("compress", cuda.compress, "CUDA")

compress = torch.ops.impl.compress.default  # gives compressed indices, plain indices and values


@torch.library.register_fake(compress, lib=_library)
def _fake(dense: Tensor, by_columns: bool, blocksize: Sequence[int]) -> Parts:
    format = Format(by_columns, tuple(blocksize))
    format.check(dense.shape, dense.dtype)
    nnz = torch.library.get_ctx().new_dynamic_size()
    return format.empty_compressed(dense), *format.empty_entries(dense, nnz)


def _save(ctx: Any, inputs: tuple, output: Parts) -> None:
    dense, by_columns, blocksize = inputs
    ctx.shape, ctx.format = dense.shape, Format(by_columns, tuple(blocksize))
    ctx.save_for_backward(*output[:2])


def _backward(ctx: Any, _compressed: Tensor, _plain: Tensor, gradient: Tensor) -> tuple[Tensor, None, None]:
    """Puts the gradient of each value back where the value came from."""
    origins = _origins(*ctx.saved_tensors, ctx.shape, *ctx.format)
    return gradient.new_zeros(math.prod(ctx.shape)).index_put((origins,), gradient).view(ctx.shape), None, None


@torch.library.custom_op("impl::compressed_origins", mutates_args=())
def _origins(
    compressed: Tensor, plain: Tensor, shape: Sequence[int], by_columns: bool, blocksize: Sequence[int]
) -> Tensor:
    """For each element of the values, its place in the flattened dense tensor. Opaque, since nnz is unbacked."""
    (*batch, rows, columns), (height, width), device = shape, blocksize or (1, 1), plain.device
    entries = torch.arange(plain.shape[-1], device=device).expand_as(plain)
    lines = torch.searchsorted(compressed[..., 1:].contiguous(), entries.contiguous(), right=True)
    row, column = (plain, lines) if by_columns else (lines, plain)
    matrix = torch.arange(math.prod(batch), device=device).view(*batch, 1)
    corners = (matrix * rows + row * height) * columns + column * width
    within = torch.arange(height, device=device)[:, None] * columns + torch.arange(width, device=device)
    return (corners[..., None, None] + within).contiguous().view(*plain.shape, *blocksize)


@_origins.register_fake
def _fake_origins(
    compressed: Tensor, plain: Tensor, shape: Sequence[int], by_columns: bool, blocksize: Sequence[int]
) -> Tensor:
    return plain.new_empty(*plain.shape, *blocksize)


torch.library.register_autograd(compress, _backward, setup_context=_save, lib=_library)
