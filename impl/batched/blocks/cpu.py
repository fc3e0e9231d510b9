"""Block-sparse products in torch's own ops, for the CPU and for GPUs that cannot run our kernels.

They are deterministic, and halves accumulate in float32.
"""

import torch
from torch import Tensor

from impl.batched import validation
from impl.batched.cpu import GATHERED_ELEMENTS, bmm_csr, check_compressed
from impl.dispatch import without_autocast


def bmm_bsr(crow: Tensor, col: Tensor, values: Tensor, dense: Tensor, rows: int) -> Tensor:
    validation.check_bsr(crow, col, values, dense, rows)
    (batch, nnz, height, width), device = values.shape, dense.device
    check_compressed(crow, col, dense.shape[1] // width)

    # We lay the blocks out as CSR, by moving each *run*: one row of one block.
    crow, line = crow.long(), torch.arange(height, device=device)
    starts = crow[:, :-1, None] * height + crow.diff()[:, :, None] * line  # of each row of the matrix, in runs
    matrix, position, row = _places(crow, nnz)
    runs = matrix[..., None], starts[matrix, row] + (position - crow[matrix, row])[..., None]
    entries, columns = values.new_empty(batch, nnz * height, width), crow.new_empty(batch, nnz * height, 1)
    entries[runs], columns[runs] = values, col.long()[:, :, None, None]
    columns = columns * width + torch.arange(width, device=device)
    crow = torch.cat((starts.flatten(1), crow[:, -1:] * height), dim=1) * width
    return bmm_csr(crow, columns.flatten(1), entries.flatten(1), dense, rows, deterministic=True)


def sampled_bsr(crow: Tensor, col: Tensor, left: Tensor, right: Tensor, height: int, width: int) -> Tensor:
    validation.check_sampled_bsr(crow, col, left, right, height, width)
    (_, rows, columns), block_columns = left.shape, right.shape[1] // width
    check_compressed(crow, col, block_columns)
    out, wide = left.new_empty(*col.shape, height, width), torch.promote_types(left.dtype, torch.float32)
    left, right = left.unflatten(1, (rows // height, height)), right.unflatten(1, (block_columns, width))
    places = (part.flatten() for part in (*_places(crow, col.shape[1]), col.long()))
    step = max(1, GATHERED_ELEMENTS // (max(height, width) * max(width, columns)))
    with without_autocast(out.device):
        for matrix, position, row, column in zip(*(part.split(step) for part in places)):
            blocks = torch.bmm(left[matrix, row].to(wide), right[matrix, column].to(wide).mT)
            out[matrix, position] = blocks.to(out.dtype)
    return out


def _places(crow: Tensor, nnz: int) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix, the position in it and the block row of each stored block, each as (B, nnz)."""
    matrix, position = torch.meshgrid(*(torch.arange(n, device=crow.device) for n in (len(crow), nnz)), indexing="ij")
    return matrix, position, torch.searchsorted(crow[:, 1:].contiguous(), position.contiguous(), right=True)
