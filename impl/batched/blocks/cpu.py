"""Block-sparse products in torch's own ops, for the CPU and for GPUs that cannot run our kernels.

They gather the dense rows that some blocks meet, and multiply by `torch.bmm`. Halves accumulate in float32.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from impl.batched import validation
from impl.batched.cpu import GATHERED_ELEMENTS, check_compressed
from impl.dispatch import without_autocast


def bmm_bsr(crow: Tensor, col: Tensor, values: Tensor, dense: Tensor, rows: int) -> Tensor:
    validation.check_bsr(crow, col, values, dense, rows)
    (height, width), (batch, depth, columns) = values.shape[2:], dense.shape
    check_compressed(crow, col, depth // width)
    block_rows, wide = rows // height, torch.promote_types(dense.dtype, torch.float32)
    out = dense.new_zeros((batch, rows, columns), dtype=wide)
    sums, slabs = out.view(batch * block_rows, height, columns), dense.unflatten(1, (depth // width, width))
    with without_autocast(dense.device):
        for matrix, position, row, column in _some_blocks(crow, col, max(height, width) * max(width, columns)):
            products = torch.bmm(values[matrix, position].to(wide), slabs[matrix, column].to(wide))
            if out.is_cpu:  # on each device, the op that adds in a fixed order
                sums.index_add_(0, matrix * block_rows + row, products)
            else:
                sums.index_put_((matrix * block_rows + row,), products, accumulate=True)
    return out.to(dense.dtype)


def sampled_bsr(crow: Tensor, col: Tensor, left: Tensor, right: Tensor, height: int, width: int) -> Tensor:
    validation.check_sampled_bsr(crow, col, left, right, height, width)
    (_, rows, columns), block_columns = left.shape, right.shape[1] // width
    check_compressed(crow, col, block_columns)
    out, wide = left.new_empty(*col.shape, height, width), torch.promote_types(left.dtype, torch.float32)
    left, right = left.unflatten(1, (rows // height, height)), right.unflatten(1, (block_columns, width))
    with without_autocast(out.device):
        for matrix, position, row, column in _some_blocks(crow, col, max(height, width) * max(width, columns)):
            blocks = torch.bmm(left[matrix, row].to(wide), right[matrix, column].to(wide).mT)
            out[matrix, position] = blocks.to(out.dtype)
    return out


def _some_blocks(crow: Tensor, col: Tensor, elements_each: int) -> Iterator[tuple[Tensor, ...]]:
    """The matrix, position, row and column of each stored block, for as many at a time as stay in the cache."""
    batch, nnz = col.shape
    numbers = torch.arange(batch * nnz, device=col.device)
    row = torch.repeat_interleave(crow.diff().flatten().long()) % max(1, crow.shape[1] - 1)
    parts = numbers // max(1, nnz), numbers % max(1, nnz), row, col.flatten().long()
    return zip(*(part.split(max(1, GATHERED_ELEMENTS // elements_each)) for part in parts))
