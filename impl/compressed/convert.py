"""The public conversions. Each gives what the `torch.Tensor` method of the same name gives.

`dense` is (*batch, rows, columns) with any strides. NaN is kept and -0.0 is not. The matrices of a batch may differ in
pattern, but torch's layouts need them to keep the same number of elements or blocks.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from impl.compressed import cuda, ops
from impl.dispatch import is_inside_compile, is_plain_cuda_call, refuse_tangents


def to_sparse_csr(dense: Tensor) -> Tensor:
    """The non-zero elements of `dense`, row by row."""
    return _convert(dense, torch.sparse_csr, False, ())


def to_sparse_csc(dense: Tensor) -> Tensor:
    """The non-zero elements of `dense`, column by column."""
    return _convert(dense, torch.sparse_csc, True, ())


def to_sparse_bsr(dense: Tensor, blocksize: int | Sequence[int]) -> Tensor:
    """The (height, width) blocks of `dense` that hold a non-zero, row by row.

    Examples:
        >>> impl.to_sparse_bsr(torch.eye(4), 2).col_indices()
        tensor([0, 1])
    """
    return _convert(dense, torch.sparse_bsr, False, _pair(blocksize))


def to_sparse_bsc(dense: Tensor, blocksize: int | Sequence[int]) -> Tensor:
    """The (height, width) blocks of `dense` that hold a non-zero, column by column."""
    return _convert(dense, torch.sparse_bsc, True, _pair(blocksize))


def _pair(blocksize: int | Sequence[int]) -> tuple[int, int]:
    try:
        height, width = blocksize if isinstance(blocksize, Sequence) else (blocksize, blocksize)
        return operator.index(height), operator.index(width)
    except (TypeError, ValueError):
        raise ValueError(f"blocksize must be one or two positive integers, got {blocksize!r}") from None


def _convert(dense: Tensor, layout: torch.layout, by_columns: bool, blocksize: tuple[int, ...]) -> Tensor:
    if not isinstance(dense, Tensor) or dense.layout is not torch.strided:
        raise TypeError(f"converting to {layout} takes a dense tensor, got {getattr(dense, 'layout', type(dense))}")
    refuse_tangents("conversion to a sparse layout", dense)
    run: Callable[..., Tensor] = _Conversion.apply if dense.requires_grad else _assemble
    if is_inside_compile():
        run = torch.compiler.disable(run)  # no graph can hold the result
    return run(dense, layout, by_columns, blocksize)


def _assemble(dense: Tensor, layout: torch.layout, by_columns: bool, blocksize: tuple[int, ...]) -> Tensor:
    compress = cuda.compress if is_plain_cuda_call(dense) else ops.compress
    compressed, plain, values = compress(dense, by_columns, blocksize)
    return torch.sparse_compressed_tensor(
        compressed, plain, values, dense.shape, layout=layout, device=dense.device, check_invariants=False
    )


class _Conversion(torch.autograd.Function):
    """As in torch, a change of layout passes the gradient through, also for elements that are not stored."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, *options: Any) -> Tensor:
        return _assemble(dense, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.to_dense(), None, None, None
